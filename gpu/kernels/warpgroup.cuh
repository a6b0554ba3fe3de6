// The building blocks of Hopper's warp-specialised kernels. They take bfloat16 only.
//
// A block has three warpgroups. The first, the producer, loads a pipeline of stages in shared
// memory. The other two, the consumers, multiply them. Each consumer has 64 of the block's ROWS.
#pragma once
#include "hopper_ptx.cuh"
#include "run.cuh"
#include "tile.cuh"

static_assert(FAST);

constexpr int ROWS = 2 * BOX, WARPGROUP = 128, THREADS = 3 * WARPGROUP, CONSUMER_WARPS = 8;

// Tells the compiler that all lanes have the same x, so that it can use uniform registers.
DEVICE int warp_uniform(int x) { return __shfl_sync(ALL_LANES, x, 0); }

DEVICE int warpgroup() { return warp_uniform(threadIdx.x / WARPGROUP); }

// Reallocates registers: a producer thread keeps KEPT, and the consumers share the rest.
template <bool PRODUCER, int KEPT>
DEVICE void take_registers() {
  set_registers<PRODUCER ? KEPT : (504 - KEPT) / 2, !PRODUCER>();
}

// Also takes its registers. Where both roles begin with the same code, the compiler joins their
// paths there and ptxas gives up (C7507). Such a kernel takes its registers inside each branch.
template <int KEPT = 24>
DEVICE bool is_producer() {
  if (warpgroup() == 0) return take_registers<true, KEPT>(), true;
  return take_registers<false, KEPT>(), false;
}

// A consumer warp's first row in the block.
DEVICE int warp_row() { return TILE * (warp_index() - 4); }

// Returns the block's dynamic shared memory, with its barriers initialised.
template <typename Layout>
DEVICE Layout& init_shared() {
  Layout& shared = dynamic_shared<Layout>();
  if (threadIdx.x == 0) shared.init();
  __syncthreads();
  return shared;
}

// A swizzled tile in shared memory, made of TMA boxes that are stored in column-major order.
template <int HEIGHT, int WIDTH>
struct alignas(1024) SharedTile {
  bf16 data[HEIGHT * WIDTH];

  DEVICE bf16* at(u32 row, u32 column) {
    return data + (column / BOX * HEIGHT + row) * BOX + (column % BOX ^ row % 8 * RUN);
  }

  // Starts loading BOX rows into those from `top` on.
  DEVICE void fill(int top, const TensorMap& map, int batch, int row, int column, Barrier& full) {
#pragma unroll
    for (int c = 0; c < WIDTH; c += BOX) tma_load(at(top, c), map, batch, row, column + c, full);
  }

  // wgmma's descriptors for step k, of 16 inner indices: columns 16k on of the rows from `top`
  // if the sum runs across the tile (K-major), or rows top + 16k on if it runs down it (MN-major).
  DEVICE u32 across(int top, int k) const {
    return corner(top) + (k / 4 * HEIGHT * BOX + k % 4 * TILE) / RUN;
  }
  DEVICE u32 down(int top, int k) const { return corner(top) + k * TILE * BOX / RUN; }

  // Issues the wgmma group d = this[top...] other[other_top...]ᵀ, on BOX rows of each.
  template <int COLUMNS = WIDTH>
  DEVICE void times_transposed(Values<BOX / 2>& d, int top, const SharedTile& other,
                               int other_top) const {
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < COLUMNS / TILE; ++k)
      wgmma<false>(d.v, across(top, k), other.across(other_top, k), k > 0);
    wgmma_commit();
  }

  // Reads columns 16t to 16t + 15 of a consumer warp's own rows. A tile of BOX rows is its own
  // warpgroup's.
  DEVICE Operand read(int t) {
    u32 bits[4];
    ldmatrix<false>(bits, lane_row(t));
    return {{{bits[0]}, {bits[1]}, {bits[2]}, {bits[3]}}};
  }

  DEVICE void write(int t, Operand x) {
    const auto& q = x.quarters;
    stmatrix<false>(lane_row(t), q[0].bits, q[1].bits, q[2].bits, q[3].bits);
  }

 private:
  DEVICE u32 corner(int top) const { return descriptor(data, 2 * HEIGHT * BOX) + top * BOX / RUN; }
  DEVICE bf16* lane_row(int t) {
    int top = HEIGHT == BOX ? warp_row() % BOX : warp_row();
    return at(top + lane_index() % TILE, TILE * t + lane_index() / TILE * RUN);
  }
};

// The full and empty barriers of a ring of stages. Item n, counted from the kernel's start, takes
// stage n % STAGES. The consumers of all BLOCKS blocks must release a stage before it is refilled.
template <int STAGES, int BLOCKS = 1>
struct Pipeline {
  Barrier full[STAGES], empty[STAGES];

  DEVICE void init(int producers = 1) {
#pragma unroll
    for (int i = 0; i < STAGES; ++i)
      init_barrier(full[i], producers), init_barrier(empty[i], BLOCKS * CONSUMER_WARPS);
  }

  // Waits until item n's stage is free, and returns the barrier for its copies.
  DEVICE Barrier& wait_empty(u32 n) {
    wait(empty[n % STAGES], n / STAGES - 1);
    return full[n % STAGES];
  }

  DEVICE Barrier& acquire(u32 n, int bytes) {
    arrive_expect_tx(wait_empty(n), bytes);
    return full[n % STAGES];
  }

  // Waits until item n has arrived, and returns its stage.
  DEVICE int wait_full(u32 n) {
    wait(full[n % STAGES], n / STAGES);
    return n % STAGES;
  }

  DEVICE void release(u32 n) {
    __syncwarp();
    if (lane_index() >= BLOCKS) return;
    BLOCKS == 1 ? arrive(empty[n % STAGES]) : arrive_remote(lane_index(), empty[n % STAGES]);
  }
};

// ---- A consumer warp's 16 rows in registers ----

// An accumulator: Tiles side by side. Element e is in the lane's row e / 2 % 2 and `column_of(e)`.
template <int WIDTH>
using RegTile = Values<WIDTH / 2>;

// Call it before a wgmma that adds to x, and after the wait for one that wrote it.
template <int n>
DEVICE void fence_operand(Values<n>& x) {
#pragma unroll
  for (int e = 0; e < n; ++e) fence_operand(x[e]);
}

template <bool B_BY_ROWS, int n>
DEVICE void wgmma(Values<n>& d, Operand a, u32 b, bool adds = true) {
  const auto& q = a.quarters;
  u32 left[4] = {q[0].bits, q[1].bits, q[2].bits, q[3].bits};
  wgmma<B_BY_ROWS>(d.v, left, b, adds);
}

// wgmma's left operand, in registers.
template <int WIDTH>
struct Operands {
  Operand tiles[WIDTH / TILE];

  Operands() = default;

  DEVICE Operands(const RegTile<WIDTH>& x) {
#pragma unroll
    for (int t = 0; t < WIDTH / TILE; ++t) tiles[t] = rounded(tile_of(x, t));
  }

  template <int HEIGHT, int COLUMNS>
  DEVICE Operands(SharedTile<HEIGHT, COLUMNS>& tile) {
#pragma unroll
    for (int t = 0; t < WIDTH / TILE; ++t) tiles[t] = tile.read(t);
  }

  // Each row's dot product with the same row of `other`. It is summed in wgmma's order, so that
  // attention's delta cancels dp exactly where the softmax is one-hot.
  DEVICE PerRow dot(const Operands& other) const {
    Tile products{};
#pragma unroll
    for (int t = 0; t < WIDTH / TILE; ++t) mma(products, tiles[t], other.tiles[t].t());
    return diagonal(products);
  }

  // Works around ptxas 12.9 and 13.0. Where a loop has two wgmmas of one shape, they give the later
  // the earlier one's operand registers, though the next iteration needs them. They do not if the
  // loop seems to change the registers, so `zero` must be unknown to the compiler.
  DEVICE void touch(u32 zero) {
#pragma unroll
    for (int i = 0; i < WIDTH / 4; ++i) tiles[i / 4].quarters[i % 4].bits ^= zero;
  }

  // Issues the wgmma group d = this tile[top...]ᵀ.
  template <int n, typename Right>
  DEVICE void times_transposed(Values<n>& d, const Right& tile, int top) const {
    multiply<false>(d, false, [&](int k) { return tile.across(top, k); });
  }

  // Issues the wgmma group d += this tile[top...].
  template <int n, typename Right>
  DEVICE void add_times(Values<n>& d, const Right& tile, int top) const {
    fence_operand(d);
    multiply<true>(d, true, [&](int k) { return tile.down(top, k); });
  }

  // Issues the wgmma group d += this tile[top...]ᵀ.
  template <int n, typename Right>
  DEVICE void add_times_transposed(Values<n>& d, const Right& tile, int top) const {
    fence_operand(d);
    multiply<false>(d, true, [&](int k) { return tile.across(top, k); });
  }

 private:
  template <bool BY_ROWS, int n, typename F>
  DEVICE void multiply(Values<n>& d, bool adds, F right) const {
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < WIDTH / TILE; ++k) wgmma<BY_ROWS>(d, tiles[k], right(k), adds || k > 0);
    wgmma_commit();
  }
};
