// Attention's causal mask in packed rows. positions[t] is token t's index within its document.
// A query sees at most `window` keys, its own included. A window of T hides nothing.
#pragma once
#include "ptx.cuh"

struct alignas(8) Span {
  int begin, end;
};

// The keys that `query` sees, if `earlier` tokens precede it in its document or its block.
DEVICE Span own_keys(int query, int earlier, int window) {
  return {query - min(earlier, window - 1), query + 1};
}

// The queries that see `key` within its own block of `chunk` tokens.
DEVICE Span own_queries(const int* positions, int key, int T, int chunk, int window) {
  auto same_document = [&](int t) { return t - positions[t] == key - positions[key]; };
  int inside = key, outside = key + min(min(chunk - positions[key] % chunk, window), T - key);
  // Binary search for the document's end. The first guess is that it outlasts the block.
  for (int t = outside - 1; t > inside; t = inside + (outside - inside) / 2)
    (same_document(t) ? inside : outside) = t;
  return {key, outside};
}
