// What Hopper's kernels are built on. They take bfloat16 only.
//
// A block has three warpgroups. The first fills a ring of slots in shared memory. The other two
// are workers, who multiply what is in the slots. Each has 64 of the block's ROWS.
#pragma once
#include "hopper_ptx.cuh"
#include "run.cuh"
#include "tile.cuh"

static_assert(FAST);

constexpr int ROWS = 2 * BOX, THREADS = 384, WORKER_WARPS = 8;

// Tells the compiler that all lanes have the same x, so that it can use the warp's own registers.
DEVICE int agreed(int x) { return __shfl_sync(ALL_LANES, x, 0); }

DEVICE int warpgroup() { return agreed(threadIdx.x / 128); }

// The first warpgroup keeps so many registers for each thread, and the workers share the rest.
template <int KEPT = 24>
DEVICE bool is_filler() {
  if (warpgroup() == 0) return set_registers<KEPT, false>(), true;
  return set_registers<(504 - KEPT) / 2, true>(), false;
}

// A worker warp's first row in the block.
DEVICE int warp_row() { return TILE * (warp_index() - 4); }

// The block's dynamic shared memory, once its barriers are ready.
template <typename Layout>
DEVICE Layout& open_shared() {
  Layout& shared = dynamic_shared<Layout>();
  if (threadIdx.x == 0) shared.open();
  __syncthreads();
  return shared;
}

// A matrix of whole boxes, a column of them after another.
template <int HEIGHT, int WIDTH>
struct alignas(1024) Sheet {
  bf16 data[HEIGHT * WIDTH];

  DEVICE bf16* at(u32 row, u32 column) {
    return data + (column / BOX * HEIGHT + row) * BOX + (column % BOX ^ row % 8 * RUN);
  }

  // Starts copying BOX rows to those from `top` on.
  DEVICE void fill(int top, const TensorMap& map, int batch, int row, int column, Barrier& barrier) {
#pragma unroll
    for (int c = 0; c < WIDTH; c += BOX) copy_box(at(top, c), map, batch, row, column + c, barrier);
  }

  // wgmma's factors, 16 inner indices at a time: columns 16k on of the rows from `top`, for a sum
  // that runs across the sheet, or rows top + 16k on, for one that runs down it.
  DEVICE u32 across(int top, int k) const {
    return corner(top) + (k / 4 * HEIGHT * BOX + k % 4 * TILE) / RUN;
  }
  DEVICE u32 down(int top, int k) const { return corner(top) + k * TILE * BOX / RUN; }

  // Starts the batch d = this[top...] other[other_top...]ᵀ, on BOX rows of each.
  DEVICE void times_transposed(Values<BOX / 2>& d, int top, const Sheet& other,
                               int other_top) const {
    begin_batch();
#pragma unroll
    for (int k = 0; k < WIDTH / TILE; ++k)
      wgmma<false>(d.v, across(top, k), other.across(other_top, k), k > 0);
    end_batch();
  }

  // Columns 16t on of a worker warp's own rows.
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
  DEVICE u32 corner(int top) const { return describe(data, 2 * HEIGHT * BOX) + top * BOX / RUN; }
  DEVICE bf16* lane_row(int t) {
    return at(warp_row() + lane_index() % TILE, TILE * t + lane_index() / TILE * RUN);
  }
};

// The barriers of SLOTS slots. Item n, counted from the kernel's start, takes slot n % SLOTS.
// The workers of all BLOCKS blocks must release a slot before any of them fills it again.
template <int SLOTS, int BLOCKS = 1>
struct Ring {
  Barrier filled[SLOTS], released[SLOTS];

  DEVICE void open(int fillers = 1) {
#pragma unroll
    for (int i = 0; i < SLOTS; ++i)
      prepare(filled[i], fillers), prepare(released[i], BLOCKS * WORKER_WARPS);
  }

  // -> the barrier for the item's copies.
  DEVICE Barrier& wait_for_room(u32 n) {
    wait(released[n % SLOTS], n / SLOTS - 1);
    return filled[n % SLOTS];
  }

  DEVICE Barrier& claim(u32 n, int bytes) {
    arrive_and_announce(wait_for_room(n), bytes);
    return filled[n % SLOTS];
  }

  // Waits until the item is there -> its slot.
  DEVICE int take(u32 n) {
    wait(filled[n % SLOTS], n / SLOTS);
    return n % SLOTS;
  }

  DEVICE void release(u32 n) {
    __syncwarp();
    if (lane_index() >= BLOCKS) return;
    BLOCKS == 1 ? arrive(released[n % SLOTS]) : arrive_in(lane_index(), released[n % SLOTS]);
  }
};

// ---- A worker warp's 16 rows in registers ----

// Results: Tiles side by side. Element e is in the lane's row e / 2 % 2, and in `column_of(e)`.
template <int WIDTH>
using Band = Values<WIDTH / 2>;

// Use it before a batch that adds to x, and after the wait for one that wrote it.
template <int n>
DEVICE void pin(Values<n>& x) {
#pragma unroll
  for (int e = 0; e < n; ++e) pin(x[e]);
}

template <bool B_BY_ROWS, int n>
DEVICE void wgmma(Values<n>& d, Operand a, u32 b, bool adds = true) {
  const auto& q = a.quarters;
  u32 left[4] = {q[0].bits, q[1].bits, q[2].bits, q[3].bits};
  wgmma<B_BY_ROWS>(d.v, left, b, adds);
}

// A left factor.
template <int WIDTH>
struct Operands {
  Operand tiles[WIDTH / TILE];

  DEVICE Operands(const Band<WIDTH>& x) {
#pragma unroll
    for (int t = 0; t < WIDTH / TILE; ++t) tiles[t] = rounded(tile_of(x, t));
  }

  DEVICE Operands(Sheet<ROWS, WIDTH>& sheet) {
#pragma unroll
    for (int t = 0; t < WIDTH / TILE; ++t) tiles[t] = sheet.read(t);
  }

  // Where a loop's later product has the shape of an earlier one, ptxas 12.9 and 13.0 give it the
  // earlier one's operand registers, though the next round needs them. Not so if the loop seems to
  // change them, so `zero` must be one that the compiler cannot know.
  DEVICE void touch(u32 zero) {
#pragma unroll
    for (int i = 0; i < WIDTH / 4; ++i) tiles[i / 4].quarters[i % 4].bits ^= zero;
  }

  // Starts the batch d = this sheet[top...]ᵀ.
  template <int n, typename Factor>
  DEVICE void times_transposed(Values<n>& d, const Factor& sheet, int top) const {
    multiply<false>(d, false, [&](int k) { return sheet.across(top, k); });
  }

  // Starts the batch d += this sheet[top...].
  template <int n, typename Factor>
  DEVICE void add_times(Values<n>& d, const Factor& sheet, int top) const {
    pin(d);
    multiply<true>(d, true, [&](int k) { return sheet.down(top, k); });
  }

 private:
  template <bool BY_ROWS, int n, typename F>
  DEVICE void multiply(Values<n>& d, bool adds, F factor) const {
    begin_batch();
#pragma unroll
    for (int k = 0; k < WIDTH / TILE; ++k) wgmma<BY_ROWS>(d, tiles[k], factor(k), adds || k > 0);
    end_batch();
  }
};
