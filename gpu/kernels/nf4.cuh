// NF4's layout, which is bitsandbytes': the first of two weights is in the high nibble.
#pragma once
#include "run.cuh"

constexpr int BLOCK = 64;  // weights per scale

// The bit offset of weight i in a 32-bit word of eight codes.
DEVICE int shift_of(int i) { return 4 * (i ^ 1); }

// Looks up weight i of such a word, unscaled. `table` has NF4's 16 values, in shared memory.
DEVICE float lut(u32 run, int i, const float* table) { return table[run >> shift_of(i) & 15]; }
