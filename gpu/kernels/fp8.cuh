// FP8: E4M3 codes with a float32 scale for each block of a row. oracle/ops/fp8.py defines both.
//
// A matrix (rows, C) is stored as codes (rows, C padded with zeros to whole blocks) and scales
// (blocks, rows). It is tiled if each FP8_BLOCK rows have the same scales.
#pragma once
#include "fp8_ptx.cuh"
#include "reduce.cuh"
#include "run.cuh"

constexpr int FP8_BLOCK = 128, BLOCK_LANES = FP8_BLOCK / RUN;
constexpr float LARGEST = 448, LEAST_AMAX = 0x1p-100f;

DEVICE int blocks_in(i64 length) { return (length + FP8_BLOCK - 1) / FP8_BLOCK; }

// The codes of a run.
struct alignas(RUN) Codes {
  u32 words[2];

  static DEVICE Codes of(Values<RUN> x) {
    return {{pack_e4m3(x[0], x[1], x[2], x[3]), pack_e4m3(x[4], x[5], x[6], x[7])}};
  }
  static DEVICE Codes at(const u8* from) { return *reinterpret_cast<const Codes*>(from); }
  DEVICE void put(u8* to) const { *reinterpret_cast<Codes*>(to) = *this; }

  DEVICE Values<RUN> values() const {
    Values<RUN> x;
#pragma unroll
    for (int i = 0; i < RUN; i += 2) unpack_e4m3(x[i], x[i + 1], words[i / 4] >> 8 * (i % 4));
    return x;
  }
};

// The largest magnitude in a block, whose runs BLOCK_LANES neighbouring lanes hold.
DEVICE float block_amax(Values<RUN> x) {
  float amax = LEAST_AMAX;
#pragma unroll
  for (int i = 0; i < RUN; ++i) amax = fmaxf(amax, fabsf(x[i]));
  return across_lanes<Max, BLOCK_LANES>(amax);
}

DEVICE float scale_for(float amax) { return amax * (1 / LARGEST); }
DEVICE float factor_for(float amax) { return LARGEST / amax; }

enum Forms { VALUES = 1, CODES = 2 };

// A matrix that a kernel writes in these FORMS: as `real`, in FP8, or both. With codes its width is
// whole blocks, and all lanes of a warp store together, each BLOCK_LANES the runs of one block.
template <int FORMS>
struct Output : RealOutput {
  u8* codes;
  float* scales;
  i64 rows;

  template <typename Run>
  DEVICE void store(i64 row, int column, int width, Run run, bool live) const {
    if (FORMS & VALUES) RealOutput::store(row, column, width, run, live);
    if constexpr (FORMS & CODES) quantize(row, column, width, run, live);
  }

 private:
  DEVICE void quantize(i64 row, int column, int width, Values<RUN> run, bool live) const {
    float amax = block_amax(run);
    Codes rounded = Codes::of(run * __fdividef(LARGEST, amax));
    if (live) rounded.put(codes + offset_of(row, column, width));
    if (live && u32(column) % FP8_BLOCK == 0)
      scales[u32(column) / FP8_BLOCK * rows + row] = scale_for(amax);
  }
};
