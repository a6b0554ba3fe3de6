// A run is the consecutive elements of one vectorised access: here 8 bfloat16s, or a word of NF4.
#pragma once
#include "values.cuh"

constexpr int RUN = 8;

DEVICE void put(real* to, Packed<real, RUN> run) {
  *reinterpret_cast<Packed<real, RUN>*>(to) = run;
}
