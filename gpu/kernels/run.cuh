// Eight neighbours: 16 bytes of bfloat16, or a word of NF4.
#pragma once
#include "values.cuh"

constexpr int RUN = 8;

DEVICE void put(real* to, Packed<real, RUN> run) {
  *reinterpret_cast<Packed<real, RUN>*>(to) = run;
}
