// delta_rule.cu's two scans on Hopper, with the same tensors.
//
// Grid: B H. Block: THREADS. Dynamic shared memory: `Shared`.
#include "hopper_delta_tiles.cuh"

constexpr int STAGES = 3;
using Stage = ScanStage<HeadTile>;

struct Shared {
  Stage stages[STAGES];
  Transposer out[CONSUMER_WARPS];
  Pipeline<STAGES> pipeline;

  DEVICE void init() { pipeline.init(); }
};

// Calls advance(scan, stage, chunk) for each chunk.
template <bool BACKWARD, typename F>
DEVICE void scan_head(const TensorMap& q, const TensorMap& k, const TensorMap& values,
                      const real* pairs, const float* factors, const float* initial, float* final,
                      Slice slice, F advance) {
  Shared& shared = init_shared<Shared>();
  if (warpgroup() == 0) {
    take_registers<true, 24>();
    for (int i = 0; threadIdx.x == 0 && i < slice.count; ++i) {
      Chunk chunk = chunk_at<BACKWARD>(slice, blockIdx.x, i);
      Stage& s = shared.stages[i % STAGES];
      int bytes = 3 * sizeof s.q + sizeof s.pairs + sizeof s.factors;
      Barrier& full = shared.pipeline.acquire(i, bytes);
      s.k.fill(k, chunk, chunk.key_head(), full), s.q.fill(q, chunk, chunk.key_head(), full);
      s.values.fill(values, chunk, chunk.head, full);
      bulk_copy(s.pairs, chunk.among_all<const Pairs>(pairs), sizeof s.pairs, full);
      bulk_copy(&s.factors, &chunk.among_all<const Factors>(factors), sizeof s.factors, full);
    }
    return;
  }

  take_registers<false, 24>();
  Scan scan{blockIdx.x, own_tile(), shared.out[own_tile()]};
  scan.begin(initial);
  for (int i = 0; i < slice.count; ++i) {
    Chunk chunk = chunk_at<BACKWARD>(slice, blockIdx.x, i);
    advance(scan, shared.stages[shared.pipeline.wait_full(i)], chunk);
    fence_async_proxy();
    shared.pipeline.release(i);
  }
  scan.end(final);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_delta_rule_forward(
    const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
    const __grid_constant__ TensorMap v, const real* pairs, const float* factors,
    const float* before, float* after, real* states, real* w, real* y,
    int T, int H, int G, int first, int count) {
  auto advance = [&](Scan& scan, Stage& s, Chunk chunk) { scan.forward(s, chunk, states, w, y); };
  scan_head<false>(q, k, v, pairs, factors, before, after, {T, H, G, first, count}, advance);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_delta_rule_backward(
    const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
    const __grid_constant__ TensorMap dy, const real* pairs, const float* factors,
    const float* dafter, float* dbefore, real* dstates, real* dvalues,
    int T, int H, int G, int first, int count) {
  auto advance = [&](Scan& scan, Stage& s, Chunk at) { scan.backward(s, at, dstates, dvalues); };
  scan_head<true>(q, k, dy, pairs, factors, dafter, dbefore, {T, H, G, first, count}, advance);
}
