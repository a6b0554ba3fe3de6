// A product with a 4-bit matrix on Hopper, as nf4_matmul.cuh describes it.
//
// Only wgmma's left factor can be in registers, so the workers compute the transposed product.
// The whole first warpgroup fills the ring.
//
// Grid: as many as there are shares. Block: THREADS. Dynamic shared memory: `Shared`.
#include "nf4_matmul.cuh"
#include "warpgroup.cuh"

constexpr int COLUMNS = 32 * WORKER_WARPS, SLOTS = 4;

struct Shared {
  Sheet<ROWS, BOX> a[SLOTS];
  Codes<COLUMNS> b[SLOTS];
  float table[16];
  Ring<SLOTS> ring;

  DEVICE void open() { ring.open(1 + 128); }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_nf4_matmul(
    const __grid_constant__ TensorMap a, const u8* packed, const float* scales, const float* values,
    float* partial, int m, int n, int k, int share) {
  if (threadIdx.x < 16) dynamic_shared<Shared>().table[threadIdx.x] = values[threadIdx.x];
  Shared& shared = open_shared<Shared>();
  Steps<ROWS, COLUMNS> step(m, n, k, share);
  u32 item = 0;
  if (is_filler<72>()) {
    for (; step.left_to_do; step.advance(), ++item) {
      Barrier& barrier = shared.ring.wait_for_room(item);
      shared.b[item % SLOTS].start_copies(packed, scales, n, k, step.left(), step.inner);
      arrive_after_copies(barrier);
      if (threadIdx.x > 0) continue;
      arrive_and_announce(barrier, sizeof shared.a[0]);
      for (int top = 0; top < ROWS; top += BOX)
        shared.a[item % SLOTS].fill(top, a, 0, step.top() + top, step.inner, barrier);
    }
    return wait_for_copies();
  }

  int warp = warp_index() - 4;
  while (step.left_to_do) {
    float* to = partial + step.part() + 32 * warp + 4 * row_of(0);
    int rows = m - step.top();
    Band<ROWS> sums[2] = {};
    do {
      int slot = shared.ring.take(item);
      Operand left[2][2][2];
      shared.b[slot].decode(left[0], warp, 0, shared.table);
      shared.b[slot].decode(left[1], warp, 1, shared.table);
      pin(sums[0]), pin(sums[1]);
      begin_batch();
#pragma unroll
      for (int i = 0; i < 8; ++i)
        wgmma<false>(sums[i % 2], left[i / 4][i / 2 % 2][i % 2], shared.a[slot].across(0, i / 2));
      end_batch();
      wait_for_batches<0>();
      pin(sums[0]), pin(sums[1]);
      shared.ring.release(item++);
    } while (step.advance());
#pragma unroll
    for (int i = 0; i < ROWS / 4; ++i) {
      int e = i / 2 * 4 + i % 2, row = column_of(e);
      auto run = Values<4>::each([&](int c) { return sums[c / 2][e + c % 2 * 2]; });
      if (row < rows) store(to + row * COLUMNS, run);
    }
  }
}
