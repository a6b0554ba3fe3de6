// The matmul with an NF4 matrix on Hopper. nf4_matmul.cuh has its contract.
//
// Only wgmma's left operand can be in registers, so the consumers compute the transposed result.
// The whole producer warpgroup loads the stages.
//
// Grid: ceil(all steps / share). Block: THREADS. Dynamic shared memory: `Shared`.
#include "nf4_matmul.cuh"
#include "warpgroup.cuh"

constexpr int COLUMNS = 32 * CONSUMER_WARPS, STAGES = 4;

struct Shared {
  SharedTile<ROWS, BOX> a[STAGES];
  Codes<COLUMNS> b[STAGES];
  float table[16];
  Pipeline<STAGES> pipeline;

  DEVICE void init() { pipeline.init(1 + 128); }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_nf4_matmul(
    const __grid_constant__ TensorMap a, const u8* packed, const float* scales, const float* values,
    float* partial, int m, int n, int k, int share) {
  if (threadIdx.x < 16) dynamic_shared<Shared>().table[threadIdx.x] = values[threadIdx.x];
  Shared& shared = init_shared<Shared>();
  Steps<ROWS, COLUMNS> step(m, n, k, share);
  u32 item = 0;
  if (is_producer<72>()) {
    for (; step.left_to_do; step.advance(), ++item) {
      Barrier& barrier = shared.pipeline.wait_empty(item);
      shared.b[item % STAGES].start_copies(packed, scales, n, k, step.left(), step.inner);
      arrive_after_copies(barrier);
      if (threadIdx.x > 0) continue;
      arrive_expect_tx(barrier, sizeof shared.a[0]);
      for (int top = 0; top < ROWS; top += BOX)
        shared.a[item % STAGES].fill(top, a, 0, step.top() + top, step.inner, barrier);
    }
    return wait_for_copies();
  }

  int warp = warp_index() - 4;
  while (step.left_to_do) {
    float* to = partial + step.part() + 32 * warp + 4 * row_of(0);
    int rows = m - step.top();
    RegTile<ROWS> sums[2] = {};
    do {
      int stage = shared.pipeline.wait_full(item);
      Operand left[2][2][2];
      shared.b[stage].decode(left[0], warp, 0, shared.table);
      shared.b[stage].decode(left[1], warp, 1, shared.table);
      fence_operand(sums[0]), fence_operand(sums[1]);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 8; ++i)
        wgmma<false>(sums[i % 2], left[i / 4][i / 2 % 2][i % 2], shared.a[stage].across(0, i / 2));
      wgmma_commit();
      wgmma_wait<0>();
      fence_operand(sums[0]), fence_operand(sums[1]);
      shared.pipeline.release(item++);
    } while (step.advance());
#pragma unroll
    for (int i = 0; i < ROWS / 4; ++i) {
      int e = i / 2 * 4 + i % 2, row = column_of(e);
      auto run = Values<4>::each([&](int c) { return sums[c / 2][e + c % 2 * 2]; });
      if (row < rows) store(to + row * COLUMNS, run);
    }
  }
}
