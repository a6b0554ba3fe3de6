// The inline PTX for FP8, which sm_89 and later GPUs have. Each wrapper also holds the C++ twin
// that the emulator runs.
#pragma once
#include "ptx.cuh"

// Rounds four floats to E4M3, ties to even. What is too large saturates, and NaN stays NaN.
DEVICE u32 pack_e4m3(float a, float b, float c, float d) {
#ifndef EMULATED
  u32 word;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(word) : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
#else
  using emulator::to_e4m3;
  return to_e4m3(a) | to_e4m3(b) << 8 | to_e4m3(c) << 16 | to_e4m3(d) << 24;
#endif
}

// Widens the two codes in the low half of `pair`.
DEVICE void unpack_e4m3(float& first, float& second, u32 pair) {
#ifndef EMULATED
  asm("{ .reg .b32 both; .reg .b16 low, high; cvt.rn.f16x2.e4m3x2 both, %2;\n"
      "mov.b32 {low, high}, both; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(first), "=f"(second) : "h"((unsigned short)pair));
#else
  emulator::Square both = emulator::from_e4m3(emulator::Bits{pair, pair >> 8});
  first = both[0], second = both[1];
#endif
}

// d (16x8) += a (16x32) b (32x8), on E4M3. Four codes stand where `mma_bf16` has a pair.
DEVICE void mma_e4m3(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
#ifndef EMULATED
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
  emulator::mma(d, a, b0, b1, emulator::dot_e4m3);
#endif
}
