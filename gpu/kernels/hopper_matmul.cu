// A layer's product on Hopper, with its adapter's share and what follows it:
//
//   a (m,k) b + narrow (m,rank) wide
//
// If TRANSPOSED, b is stored as (n,k) and wide as (n,rank); else as (k,n) and (rank,n). The adapter
// only lengthens the sum. k, n and rank are multiples of 8, and rank may be 0. By ENDING:
//
//   SUM               out (m,n) = the product + add (m,n), which may be null
//   SWIGLU            b has 2n rows. gate_up (m,2n) = the product; out (m,n) = its SwiGLU
//   SWIGLU_BACKWARD   the product is the gradient of out. gate_up (m,2n) becomes its own gradient,
//                     and out (m,n) the SwiGLU that it had
//
// In oracle/ops these are linear.py, lora.py and swiglu.py.
//
// The workers only multiply. They leave each tile in shared memory, and the first warpgroup's spare
// warps end it while the next is under way. A cluster's blocks lie above each other, and share b.
//
// Grid: any number of clusters. Block: THREADS. Dynamic shared memory: `Shared`.
#include "swiglu.cuh"
#include "warpgroup.cuh"

enum Ending { SUM, SWIGLU, SWIGLU_BACKWARD };

constexpr int COLUMNS = 256, SLOTS = 3, SPARE_WARPS = 3;
constexpr int OUTPUTS = ENDING == SWIGLU ? COLUMNS / 2 : COLUMNS;  // a tile's columns of `out`

struct Slot {
  Sheet<ROWS, BOX> a;
  Sheet<TRANSPOSED ? COLUMNS : BOX, TRANSPOSED ? BOX : COLUMNS> b;
};

struct Shared {
  Slot slots[SLOTS];
  Sheet<ROWS, COLUMNS> tile;
  Ring<SLOTS, CLUSTER> ring;
  Barrier vacated, multiplied;

  DEVICE void open() {
    ring.open();
    prepare(vacated, 32 * SPARE_WARPS), prepare(multiplied, 32 * WORKER_WARPS);
  }
};

// A block's tiles. The clusters cross the matrix in bands, whose rows of a stay in the L2 cache.
struct Tiles {
  static constexpr u32 BAND = 8;
  u32 down, across, taken = 0;
  int top, left;

  DEVICE Tiles(int m, int n)
      : down((m - 1) / (CLUSTER * ROWS) + 1), across((n - 1) / OUTPUTS + 1) {}

  DEVICE u32 upcoming() const { return (blockIdx.x + taken * gridDim.x) / CLUSTER; }
  DEVICE bool more() const { return upcoming() < down * across; }

  DEVICE bool next() {
    if (!more()) return false;
    u32 above = upcoming() / (BAND * across) * BAND, within = upcoming() % (BAND * across);
    u32 height = min(u32(BAND), down - above);
    top = ROWS * (CLUSTER * (above + within % height) + blockIdx.x % CLUSTER);
    left = OUTPUTS * (within / height);
    return ++taken;
  }
};

// Starts copying a tile's factors, BOX inner indices to a slot.
DEVICE void fill(Shared& shared, u32& item, const TensorMap& a, const TensorMap& b, Tiles tile, int n,
                 int k) {
  for (int inner = 0; inner < k; inner += BOX, ++item) {
    Barrier& barrier = shared.ring.claim(item, sizeof(Slot));
    Slot& slot = shared.slots[item % SLOTS];
#pragma unroll
    for (int top = 0; top < ROWS; top += BOX)
      slot.a.fill(top, a, 0, tile.top + top, inner, barrier);
#pragma unroll
    for (int j = 0; j < COLUMNS; j += BOX) {
      if (!copies_part(j / (COLUMNS / CLUSTER))) continue;
      int column = tile.left + j % OUTPUTS + j / OUTPUTS * n;
      if (TRANSPOSED) copy_box_to_cluster(slot.b.at(j, 0), b, column, inner, barrier);
      else copy_box_to_cluster(slot.b.at(0, j), b, inner, column, barrier);
    }
  }
}

DEVICE void multiply(Band<COLUMNS>& sums, Shared& shared, u32& item, int k, int rank) {
  int top = BOX * (warpgroup() - 1);
  u32 first = item;
  auto step = [&](const Slot& slot, int t) {
    u32 b = TRANSPOSED ? slot.b.across(0, t) : slot.b.down(0, t);
    wgmma<!TRANSPOSED>(sums.v, slot.a.across(top, t), b, t > 0 || item > first);
  };
  // The other worker keeps the tensor cores busy meanwhile, and the slot is free at the earliest.
  auto end_slot = [&] { wait_for_batches<0>(), shared.ring.release(item++); };
  for (int inner = 0; inner < k; inner += BOX) {
    const Slot& slot = shared.slots[shared.ring.take(item)];
    begin_batch();
#pragma unroll
    for (int t = 0; t < BOX / TILE; ++t) step(slot, t);
    end_batch();
    end_slot();
  }
  for (int inner = 0; inner < rank; inner += BOX) {
    const Slot& slot = shared.slots[shared.ring.take(item)];
#pragma unroll 1
    for (int t = 0; TILE * t < min(rank - inner, BOX); ++t)
      begin_batch(), step(slot, t), end_batch();
    end_slot();
  }
  pin(sums);
}

// What warp `warp` of `warps` has of a tile: a run of columns for each lane, in every so many rows.
struct Share {
  int first, step, rows, column;
  i64 top, left;

  DEVICE Share(Tiles tile, int m, int n, int warp, int warps) : top(tile.top) {
    constexpr int LANES = OUTPUTS / RUN;
    first = (32 * warp + lane_index()) / LANES, step = 32 * warps / LANES;
    column = lane_index() % LANES * RUN, left = tile.left + column;
    rows = left < n ? min(ROWS, m - tile.top) : 0;
  }

  template <typename Element>
  DEVICE Element* in(Element* matrix, int width, int row) const {
    return matrix + (top + row) * width + left;
  }
};

DEVICE void end_tile(Sheet<ROWS, COLUMNS>& tile, Share own, real* gate_up, real* out, int n) {
  constexpr int BATCH = 8;  // rows that are fetched before any is waited for
  for (int first = own.first; first < own.rows; first += BATCH * own.step) {
    Packed<real, RUN> gates[BATCH], ups[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      int row = first + i * own.step < own.rows ? first + i * own.step : first;
      bool stored = ENDING == SWIGLU_BACKWARD;
      const real* gate = stored ? own.in(gate_up, 2 * n, row) : tile.at(row, own.column);
      gates[i] = fetch<RUN>(gate);
      if (ENDING != SUM)
        ups[i] = fetch<RUN>(stored ? gate + n : tile.at(row, own.column + OUTPUTS));
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      int row = first + i * own.step;
      if (row >= own.rows) break;
      if (ENDING == SUM) {
        put(own.in(out, n, row), gates[i]);
        continue;
      }
      real* gate = own.in(gate_up, 2 * n, row);
      Swiglu<RUN> swiglu(unpack(gates[i]), unpack(ups[i]));
      store(own.in(out, n, row), swiglu.y());
      if (ENDING == SWIGLU) {
        put(gate, gates[i]), put(gate + n, ups[i]);
      } else {
        Values<RUN> dy = load<RUN>(tile.at(row, own.column));
        store(gate, swiglu.dgate(dy)), store(gate + n, swiglu.dup(dy));
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER, 1, 1)
hopper_matmul(
    const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
    const __grid_constant__ TensorMap narrow, const __grid_constant__ TensorMap wide, const real* add,
    real* gate_up, real* out, int m, int n, int k, int rank) {
  Shared& shared = open_shared<Shared>();
  sync_cluster();  // the partner's barriers are ready too
  Tiles tile(m, n);
  u32 item = 0;
  int warp = agreed(warp_index());
  if (warp == 0) {
    while (lane_index() == 0 && tile.next()) {
      fill(shared, item, a, b, tile, n, k);
      fill(shared, item, narrow, wide, tile, n, rank);
    }
  } else if (warp <= SPARE_WARPS) {
    while (tile.next()) {
      Share own(tile, m, n, warp - 1, SPARE_WARPS);
      if (ENDING == SUM && add) {
        for (int row = own.first; row < own.rows; row += own.step)
          copy_async(shared.tile.at(row, own.column), own.in(add, n, row), true);
        wait_for_copies();
      }
      arrive(shared.vacated);
      wait(shared.multiplied, tile.taken - 1);
      if (tile.more()) end_tile(shared.tile, own, gate_up, out, n);
    }
  } else {
    while (tile.next()) {
      Band<COLUMNS> sums;
      multiply(sums, shared, item, k, rank);
      wait(shared.vacated, tile.taken - 1);
#pragma unroll
      for (int t = 0; t < COLUMNS / TILE; ++t) {
        Tile part = tile_of(sums, t);
        if (ENDING == SUM && add) part += widened(shared.tile.read(t));
        shared.tile.write(t, rounded(part));
      }
      arrive(shared.multiplied);
    }
  }
  if (warp > 0 && tile.taken > 0) {  // nothing hides the last tile's end, so all take part in it
    wait(shared.multiplied, tile.taken - 1);
    end_tile(shared.tile, Share(tile, m, n, warp - 1, THREADS / 32 - 1), gate_up, out, n);
  }
  sync_cluster();  // the partner has made its last arrival here
}
