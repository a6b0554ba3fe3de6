// Which tokens of a row meet in attention.
#pragma once
#include "ptx.cuh"

struct alignas(8) Span {
  int begin, end;
};

// The queries that have this key in their own block: from itself to that block's end.
DEVICE Span own_queries(const int* positions, int key, int T, int chunk) {
  auto same_document = [&](int t) { return t - positions[t] == key - positions[key]; };
  int inside = key, outside = key + min(chunk - positions[key] % chunk, T - key);
  // A bisection, whose first guess is that the document lasts.
  for (int t = outside - 1; t > inside; t = inside + (outside - inside) / 2)
    (same_document(t) ? inside : outside) = t;
  return {key, outside};
}
