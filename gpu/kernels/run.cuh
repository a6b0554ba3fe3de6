// A run is the consecutive elements of one vectorised access: here 8 bfloat16s, or a word of NF4.
#pragma once
#include "values.cuh"

constexpr int RUN = 8;

DEVICE Packed<real, RUN> fetch_if(bool exists, const real* from) {
  return exists ? fetch<RUN>(from) : Packed<real, RUN>{};
}

DEVICE void put(real* to, Packed<real, RUN> run) {
  *reinterpret_cast<Packed<real, RUN>*>(to) = run;
}

DEVICE u64 offset_of(u64 row, u32 column, u32 width) { return row * width + column; }

// A matrix that a kernel writes a run at a time.
struct RealOutput {
  real* values;

  DEVICE void store(i64 row, int column, int width, Packed<real, RUN> run, bool live) const {
    if (live) put(values + offset_of(row, column, width), run);
  }
  template <int n>
  DEVICE void store(i64 row, int column, int width, Values<n> run, bool live) const {
    if (live) ::store(values + offset_of(row, column, width), run);
  }
};
