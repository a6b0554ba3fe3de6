// What Hopper's matmuls on bfloat16 and on FP8 share: their tiles, and the main loop on bfloat16.
//
//   result = a (m,k) b + lora_x (m,rank) lora_w    The LoRA term is (x Aᵀ) Bᵀ, or (dy B) A.
//
// If TRANSPOSED, b is stored as (n,k) and lora_w as (n,rank); else as (k,n) and (rank,n). The
// adapter only lengthens the main loop. k, n and rank are multiples of 8; rank may be 0.
// hopper_epilogue.cuh says what becomes of the result.
//
// A cluster's blocks take different rows, and share b.
//
// Grid: any number of clusters up to one for each tile (it is persistent). Block: THREADS.
// Dynamic shared memory: `Shared`.
#pragma once
#include "hopper_epilogue.cuh"

struct Stage {
  SharedTile<ROWS, BOX> a;
  union {
    SharedTile<COLUMNS, BOX> transposed;
    SharedTile<BOX, COLUMNS> b;
  };
};

// The tile scheduler. Clusters cross the output in bands, whose rows of a stay in the L2 cache.
// They cross it once for each of the `parts` into which the sum is split.
struct Tiles : Corner {
  static constexpr u32 BAND = 8;
  u32 down, across, parts, part, taken = 0;

  DEVICE Tiles(int m, int n, int parts = 1)
      : down((m - 1) / (CLUSTER * ROWS) + 1), across((n - 1) / OUTPUTS + 1), parts(parts) {}

  DEVICE u32 upcoming() const { return (blockIdx.x + taken * gridDim.x) / CLUSTER; }
  DEVICE bool more() const { return upcoming() < down * across * parts; }

  DEVICE bool next() {
    if (!more()) return false;
    part = parts > 1 ? upcoming() / (down * across) : 0;
    u32 number = upcoming() - part * down * across;
    u32 above = number / (BAND * across) * BAND, within = number % (BAND * across);
    u32 height = min(u32(BAND), down - above);
    top = ROWS * (CLUSTER * (above + within % height) + blockIdx.x % CLUSTER);
    left = OUTPUTS * (within / height);
    return ++taken;
  }
};

// The result's column that a tile has as its column j.
DEVICE int result_column(Corner tile, int j, int n) {
  return tile.left + j % OUTPUTS + j / OUTPUTS * n;
}

// Starts loading an output tile's operands, for BOX inner indices of 16 bits from `inner` on.
template <bool B_TRANSPOSED>
DEVICE void fill(Stage& stage, const TensorMap& a, const TensorMap& b, Corner tile, int n,
                 int inner, Barrier& barrier) {
#pragma unroll
  for (int top = 0; top < ROWS; top += BOX) stage.a.fill(top, a, 0, tile.top + top, inner, barrier);
#pragma unroll
  for (int j = 0; j < COLUMNS; j += BOX) {
    if (!copies_part(j / (COLUMNS / CLUSTER))) continue;
    int column = result_column(tile, j, n);
    if (B_TRANSPOSED) tma_load_multicast(stage.transposed.at(j, 0), b, column, inner, barrier);
    else tma_load_multicast(stage.b.at(0, j), b, inner, column, barrier);
  }
}

// A consumer's first row in the block.
DEVICE int consumer_top() { return BOX * (warpgroup() - 1); }

// Issues step t of a stage of bfloat16, for the tile's columns from `first` on.
template <int n>
DEVICE void multiply(Values<n>& sums, const Stage& stage, int top, int first, int t, bool adds) {
  u32 b = TRANSPOSED ? stage.transposed.across(first, t) : stage.b.down(first, t);
  wgmma<!TRANSPOSED>(sums.v, stage.a.across(top, t), b, adds);
}

// The kernel's three roles. For each tile, the producer warp calls produce(), each consumer
// consume(sums), and the spare warps take the result.
template <int PRODUCER_REGISTERS, int BATCH, typename To, typename Produce, typename Consume>
DEVICE void run_roles(HandOff<BATCH>& output, Tiles& tiles, const To& to, Produce produce,
                      Consume consume) {
  if (is_producer<PRODUCER_REGISTERS>()) {
    if (warp_uniform(warp_index()) == 0) {
      while (tiles.next()) produce();
    } else {
      while (tiles.next()) output.take(tiles, tiles.taken - 1, to);
    }
    sync_cluster();  // the peer has made its last arrival here
  } else {
    while (tiles.next()) {
      RegTile<COLUMNS> sums{};
      consume(sums);
      output.give(sums, tiles.taken - 1, to);
    }
    output.take_chunks(tiles.taken - 1, to);
    sync_cluster();
  }
}
