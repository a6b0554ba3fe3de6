// A paged key/value cache. Sequences take pages of PAGE tokens as they grow, and may share them.
//
//   cache (pages, 2 G, PAGE, N): G heads of keys, then G of values
//   table (slots, width): each sequence's pages, or -1 where no query will read
//   positions, slots (rows): as in slots.cuh
#pragma once
#include "ptx.cuh"

constexpr int PAGE = 64;

// One sequence's part of the cache.
struct Pages {
  const int* own;
  int G;

  DEVICE Pages(const int* table, int width, int slot, int G)
      : own(table + i64(slot) * width), G(G) {}

  DEVICE i64 page(int position) const { return own[position / PAGE]; }

  // Where a token's head lies in the cache, counted in heads.
  DEVICE i64 at(int position, int head) const {
    return (page(position) * 2 * G + head) * PAGE + position % PAGE;
  }
};
