// Dropout with a counter-based mask: out = mask · x / (1 − threshold / 2¹⁶) (+ add). It is its own
// backward, and nothing is saved, since the same keys give the same mask again.
//
//   x, out (rows,C); add (rows,C), or null; keys (rows). C may be any number.
//
// oracle/spec/dropout.py defines the mask.
//
// Grid: a thread for every run of a row, in blocks of any size.
#include "philox.cuh"
#include "run.cuh"

extern "C" __global__ void dropout(
    const real* x, const real* add, const int* keys, real* out, int threshold, int stream,
    int rows, int C) {
  i64 run = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  int runs = (C + RUN - 1) / RUN, row = run / runs;
  if (row >= rows) return;
  u32 counter = run % runs, column = RUN * counter;
  Words random = philox({counter, u32(keys[row]), u32(stream), 0});
  float scale = __fdividef(1, 1 - threshold / 65536.0f);
  auto factors = Values<RUN>::each([&](int i) {
    return int(random.at[i / 2] >> 16 * (i % 2) & 0xffff) < threshold ? 0 : scale;
  });
  u64 at = offset_of(row, column, C);
  if (C % RUN == 0) {
    Values<RUN> kept = factors * load<RUN>(x + at);
    return store(out + at, add ? kept + load<RUN>(add + at) : kept);
  }
#pragma unroll
  for (int i = 0; i < RUN; ++i)
    if (column + i < C)
      put(out + at + i, factors[i] * get(x + at + i) + (add ? get(add + at + i) : 0));
}
