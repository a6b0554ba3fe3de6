// NF4's layout, which is bitsandbytes': the first of two weights is in the high nibble.
#pragma once
#include "run.cuh"

constexpr int BLOCK = 64;  // weights to a scale

// Where weight i of a run stands in the run's four bytes.
DEVICE int shift_of(int i) { return 4 * (i ^ 1); }

// Weight i before its scale. `table` has the 16 values, in shared memory.
DEVICE float unit(u32 run, int i, const float* table) { return table[run >> shift_of(i) & 15]; }
