// A linear layer's matmul on Hopper, fused with its LoRA adapter and an epilogue:
//
//   result = a (m,k) b + lora_x (m,rank) lora_w    The LoRA term is (x Aᵀ) Bᵀ, or (dy B) A.
//
// If TRANSPOSED, b is stored as (n,k) and lora_w as (n,rank); else as (k,n) and (rank,n). The
// adapter only lengthens the main loop. k, n and rank are multiples of 8; rank may be 0. EPILOGUE:
//
//   SUM               out (m,n) = result + add (m,n), which may be null
//   SWIGLU            b has 2n rows. gate_up (m,2n) = result; out (m,n) = its SwiGLU
//   SWIGLU_BACKWARD   result is the gradient of out. gate_up (m,2n) becomes its own gradient,
//                     and out (m,n) is the forward's SwiGLU, recomputed
//
// In oracle/ops these are linear.py, lora.py and swiglu.py.
//
// The consumers leave each output tile in shared memory, and the producer warpgroup's other warps
// run its epilogue during the next main loop. A cluster's blocks take different rows, and share b.
//
// Grid: any number of clusters (it is persistent). Block: THREADS. Dynamic shared memory: `Shared`.
#include "swiglu.cuh"
#include "warpgroup.cuh"

enum Epilogue { SUM, SWIGLU, SWIGLU_BACKWARD };

constexpr int COLUMNS = 256, STAGES = 3, EPILOGUE_WARPS = 3;
constexpr int OUTPUTS = EPILOGUE == SWIGLU ? COLUMNS / 2 : COLUMNS;  // a tile's columns of `out`
using OutputTile = SharedTile<ROWS, COLUMNS>;

struct Stage {
  SharedTile<ROWS, BOX> a;
  SharedTile<TRANSPOSED ? COLUMNS : BOX, TRANSPOSED ? BOX : COLUMNS> b;
};

struct Shared {
  Stage stages[STAGES];
  OutputTile tile;
  Pipeline<STAGES, CLUSTER> pipeline;
  Barrier tile_empty, tile_full;

  DEVICE void init() {
    pipeline.init();
    init_barrier(tile_empty, 32 * EPILOGUE_WARPS), init_barrier(tile_full, 32 * CONSUMER_WARPS);
  }
};

// The tile scheduler. Clusters cross the output in bands, whose rows of a stay in the L2 cache.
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

// The producer's main loop: loads one output tile's operands, BOX inner indices per stage.
DEVICE void fill(Shared& shared, u32& item, const TensorMap& a, const TensorMap& b, Tiles tile,
                 int n, int k) {
  for (int inner = 0; inner < k; inner += BOX, ++item) {
    Barrier& barrier = shared.pipeline.acquire(item, sizeof(Stage));
    Stage& stage = shared.stages[item % STAGES];
#pragma unroll
    for (int top = 0; top < ROWS; top += BOX)
      stage.a.fill(top, a, 0, tile.top + top, inner, barrier);
#pragma unroll
    for (int j = 0; j < COLUMNS; j += BOX) {
      if (!copies_part(j / (COLUMNS / CLUSTER))) continue;
      int column = tile.left + j % OUTPUTS + j / OUTPUTS * n;
      if (TRANSPOSED) tma_load_multicast(stage.b.at(j, 0), b, column, inner, barrier);
      else tma_load_multicast(stage.b.at(0, j), b, inner, column, barrier);
    }
  }
}

DEVICE void mainloop(RegTile<COLUMNS>& sums, Shared& shared, u32& item, int k, int rank) {
  int top = BOX * (warpgroup() - 1);
  u32 first = item;
  auto step = [&](const Stage& stage, int t) {
    u32 b = TRANSPOSED ? stage.b.across(0, t) : stage.b.down(0, t);
    wgmma<!TRANSPOSED>(sums.v, stage.a.across(top, t), b, t > 0 || item > first);
  };
  // Waiting at once frees the stage soonest. The other consumer keeps the tensor cores busy.
  auto release_stage = [&] { wgmma_wait<0>(), shared.pipeline.release(item++); };
  for (int inner = 0; inner < k; inner += BOX) {
    const Stage& stage = shared.stages[shared.pipeline.wait_full(item)];
    wgmma_fence();
#pragma unroll
    for (int t = 0; t < BOX / TILE; ++t) step(stage, t);
    wgmma_commit();
    release_stage();
  }
  for (int inner = 0; inner < rank; inner += BOX) {
    const Stage& stage = shared.stages[shared.pipeline.wait_full(item)];
#pragma unroll 1
    for (int t = 0; TILE * t < min(rank - inner, BOX); ++t)
      wgmma_fence(), step(stage, t), wgmma_commit();
    release_stage();
  }
  fence_operand(sums);
}

// The epilogue's work for warp `warp` of `warps`: RUN columns per lane, in every `step`th row.
struct Partition {
  int first, step, rows, column;
  i64 top, left;

  DEVICE Partition(Tiles tile, int m, int n, int warp, int warps) : top(tile.top) {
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

DEVICE void epilogue(OutputTile& tile, Partition own, real* gate_up, real* out, int n) {
  constexpr int BATCH = 8;  // rows whose loads are in flight together
  for (int first = own.first; first < own.rows; first += BATCH * own.step) {
    Packed<real, RUN> gates[BATCH], ups[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      int row = first + i * own.step < own.rows ? first + i * own.step : first;
      bool stored = EPILOGUE == SWIGLU_BACKWARD;
      const real* gate = stored ? own.in(gate_up, 2 * n, row) : tile.at(row, own.column);
      gates[i] = fetch<RUN>(gate);
      if (EPILOGUE != SUM)
        ups[i] = fetch<RUN>(stored ? gate + n : tile.at(row, own.column + OUTPUTS));
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      int row = first + i * own.step;
      if (row >= own.rows) break;
      if (EPILOGUE == SUM) {
        put(own.in(out, n, row), gates[i]);
        continue;
      }
      real* gate = own.in(gate_up, 2 * n, row);
      Swiglu<RUN> swiglu(unpack(gates[i]), unpack(ups[i]));
      store(own.in(out, n, row), swiglu.y());
      if (EPILOGUE == SWIGLU) {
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
    const __grid_constant__ TensorMap lora_x, const __grid_constant__ TensorMap lora_w,
    const real* add, real* gate_up, real* out, int m, int n, int k, int rank) {
  Shared& shared = init_shared<Shared>();
  sync_cluster();  // the peer's barriers are initialised too
  Tiles tile(m, n);
  u32 item = 0;
  int warp = warp_uniform(warp_index());
  if (warp == 0) {
    while (lane_index() == 0 && tile.next()) {
      fill(shared, item, a, b, tile, n, k);
      fill(shared, item, lora_x, lora_w, tile, n, rank);
    }
  } else if (warp <= EPILOGUE_WARPS) {
    while (tile.next()) {
      Partition own(tile, m, n, warp - 1, EPILOGUE_WARPS);
      if (EPILOGUE == SUM && add) {
        for (int row = own.first; row < own.rows; row += own.step)
          copy_async(shared.tile.at(row, own.column), own.in(add, n, row), true);
        wait_for_copies();
      }
      arrive(shared.tile_empty);
      wait(shared.tile_full, tile.taken - 1);
      if (tile.more()) epilogue(shared.tile, own, gate_up, out, n);
    }
  } else {
    while (tile.next()) {
      RegTile<COLUMNS> sums;
      mainloop(sums, shared, item, k, rank);
      wait(shared.tile_empty, tile.taken - 1);
#pragma unroll
      for (int t = 0; t < COLUMNS / TILE; ++t) {
        Tile part = tile_of(sums, t);
        if (EPILOGUE == SUM && add) part += widened(shared.tile.read(t));
        shared.tile.write(t, rounded(part));
      }
      arrive(shared.tile_full);
    }
  }
  if (warp > 0 && tile.taken > 0) {  // no main loop hides the last epilogue, so all warps help
    wait(shared.tile_full, tile.taken - 1);
    epilogue(shared.tile, Partition(tile, m, n, warp - 1, THREADS / 32 - 1), gate_up, out, n);
  }
  sync_cluster();  // the peer has made its last arrival here
}
