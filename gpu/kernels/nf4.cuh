// NF4's layout, which is bitsandbytes': the first of two weights is in the high nibble.
#pragma once
#include "values.cuh"

constexpr int BLOCK = 64;  // weights to a scale
constexpr int RUN = 8;     // weights to a word

// Where weight i of a run stands in the run's four bytes.
DEVICE int shift_of(int i) { return 4 * (i ^ 1); }

// `table` has the 16 values, in shared memory.
DEVICE Values<RUN> decoded(u32 bits, float scale, const float* table) {
  return Values<RUN>::each([&](int i) { return table[bits >> shift_of(i) & 15]; }) * scale;
}
