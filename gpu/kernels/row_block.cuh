// Row blocks: how the per-token kernels tile a (rows, C) tensor, where rows = B T.
//
// A block takes `block_rows` consecutive rows, and each thread the same CHANNELS of them all, so
// per-channel parameters and their gradients stay in registers. Each block writes its part of those
// gradients to `partial` (row blocks, vectors, C), which reduce_partials.cu then adds up.
#pragma once
#include "reduce.cuh"

#ifndef CHANNELS
#define CHANNELS 4
#endif
using Vec = Values<CHANNELS>;

struct RowBlock {
  i64 begin, end;
  int C, channel;

  DEVICE RowBlock(i64 rows, int C, int block_rows)
      : begin(i64(blockIdx.x) * block_rows),
        end(min(begin + block_rows, rows)),
        C(C),
        channel(CHANNELS * (blockIdx.y * blockDim.x + threadIdx.x)) {}

  // Threads past the last channel only pad a warp: they read zeros and write nothing.
  DEVICE bool live() const { return channel < C; }

  template <typename Element>
  DEVICE Vec read(const Element* tensor, i64 row) const {
    return live() ? load<CHANNELS>(tensor + row * C + channel) : Vec{};
  }

  // For loads without a branch. Idle threads get the first channels, and must ignore them.
  DEVICE i64 offset(i64 row) const { return row * C + (live() ? channel : 0); }

  template <typename Element>
  DEVICE void write(Element* tensor, i64 row, Vec x) const {
    if (live()) store(tensor + row * C + channel, x);
  }

  template <int VECTORS>
  DEVICE void write_partial(float* partial, const Vec (&gradients)[VECTORS]) const {
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) write(partial, i64(blockIdx.x) * VECTORS + i, gradients[i]);
  }
};

DEVICE float head_sum(Vec x) { return across_lanes<Sum, N / CHANNELS>(sum(x)); }
DEVICE float head_mean(Vec x) { return head_sum(x) * (1.0f / N); }
