// A linear layer's matmul on Hopper, in bfloat16, fused with its LoRA adapter and an epilogue.
// hopper_matmul.cuh has its contract. In oracle/ops it is linear.py and lora.py.
#include "hopper_matmul.cuh"

constexpr int STAGES = 3;

struct Shared {
  Stage stages[STAGES];
  HandOff<SIDES == 2 ? 4 : 8> output;  // 8 loads to a lane, or the consumers would spill
  Pipeline<STAGES, CLUSTER> pipeline;

  DEVICE void init() { pipeline.init(), output.init(); }
};

DEVICE void produce(Shared& shared, u32& item, const TensorMap& a, const TensorMap& b, Corner tile,
                    int n, int k) {
  for (int inner = 0; inner < k; inner += BOX, ++item) {
    Barrier& barrier = shared.pipeline.acquire(item, sizeof(Stage));
    fill<TRANSPOSED>(shared.stages[item % STAGES], a, b, tile, n, inner, barrier);
  }
}

DEVICE void mainloop(RegTile<COLUMNS>& sums, Shared& shared, u32& item, int top, int k) {
  for (int inner = 0; inner < k; inner += BOX) {
    const Stage& stage = shared.stages[shared.pipeline.wait_full(item)];
    wgmma_fence();
#pragma unroll
    for (int t = 0; t < BOX / TILE; ++t) multiply(sums, stage, top, 0, t, t > 0 || inner > 0);
    wgmma_commit();
    // Waiting at once frees the stage soonest. The other consumer keeps the tensor cores busy.
    wgmma_wait<0>(), shared.pipeline.release(item++);
  }
}

DEVICE void add_lora(RegTile<COLUMNS>& sums, Shared& shared, u32& item, int top, int rank) {
  for (int inner = 0; inner < rank; inner += BOX) {
    const Stage& stage = shared.stages[shared.pipeline.wait_full(item)];
#pragma unroll 1
    for (int t = 0; TILE * t < min(rank - inner, BOX); ++t)
      wgmma_fence(), multiply(sums, stage, top, 0, t, true), wgmma_commit();
    wgmma_wait<0>();
    shared.pipeline.release(item++);
  }
  fence_operand(sums);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER, 1, 1)
hopper_matmul(
    const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
    const __grid_constant__ TensorMap lora_x, const __grid_constant__ TensorMap lora_w,
    const __grid_constant__ TensorMap out_map,
    const real* side, real* gate_up, real* out, int m, int n, int k, int rank) {
  Shared& shared = init_shared<Shared>();
  sync_cluster();  // the peer's barriers are initialised too
  Tiles tiles(m, n);
  u32 item = 0;
  run_roles<152>(
      shared.output, tiles, Outputs<>{side, {gate_up}, {out}, out_map, m, n},
      [&] {
        if (lane_index() > 0) return;
        produce(shared, item, a, b, tiles, n, k);
        produce(shared, item, lora_x, lora_w, tiles, n, rank);
      },
      [&](RegTile<COLUMNS>& sums) {
        mainloop(sums, shared, item, consumer_top(), k);
        add_lora(sums, shared, item, consumer_top(), rank);
      });
}
