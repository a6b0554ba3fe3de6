// A decoder keeps each sequence in a slot. A pass takes B rows of T tokens, each row of one
// sequence, and `slots` (B, T) has each token's slot, or -1 for the padding at a row's end.
#pragma once
#include "ptx.cuh"

// How many of a row's T tokens are not padding.
DEVICE int real_tokens(const int* slots, int T) {
  int inside = 0, outside = T;
  while (inside < outside) {
    int t = (inside + outside) / 2;
    if (slots[t] >= 0) inside = t + 1;
    else outside = t;
  }
  return inside;
}
