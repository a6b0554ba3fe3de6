// Attention's causal mask in packed rows. positions[t] is token t's index within its document.
#pragma once
#include "ptx.cuh"

struct alignas(8) Span {
  int begin, end;
};

// The queries that see `key` within its own block of `chunk` tokens: from `key` to the block's end.
DEVICE Span own_queries(const int* positions, int key, int T, int chunk) {
  auto same_document = [&](int t) { return t - positions[t] == key - positions[key]; };
  int inside = key, outside = key + min(chunk - positions[key] % chunk, T - key);
  // Binary search for the document's end. The first guess is that it outlasts the block.
  for (int t = outside - 1; t > inside; t = inside + (outside - inside) / 2)
    (same_document(t) ? inside : outside) = t;
  return {key, outside};
}
