// A matmul for up to TOKENS tokens, which takes as long as reading the matrix.
//
//   out = activation(a bᵀ + the adapter's term) + add
//
//   a (batch, m, k), k a multiple of RUN; b (batch, n, k); add, or null, and out (batch, m, n)
//   With GATED, b has 2n rows, gate above up, and the activation is swiglu.cuh's.
//
// The adapter, unless null: b's rows from `second` on and from `third` on belong to further
// linears. Row i of linear j gains scale · lora_x[:, j, :] · lora_w[i].
//
//   lora_x (m, linears, rank); lora_w (b's rows, rank); rank is a multiple of RUN
//
// Each processor gets one block, and each block an equal share of the outputs, which it takes in
// groups of ROWS rows of b. Its warps divide k, and each copies its part through a ring of STAGES.
// Those fill while earlier kernels still run, so two blocks must fit a processor.
//
// Grid: up to n blocks, by the batch. Block: THREADS. Dynamic shared memory: `Shared`.
#include "direct_tiles.cuh"
#include "squared_relu.cuh"
#include "swiglu.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32, ROWS = 24;
constexpr int OUTPUTS = GATED ? ROWS / 2 : ROWS;                 // of a group, at most
constexpr int LINE = 128 / sizeof(real), WIDE = 16 / sizeof(real);  // a stage's columns; a copy's

// ROWS rows of b, then those of a. Odd rows swap their halves, against bank conflicts.
struct alignas(128) Stage {
  real data[ROWS + TOKENS][LINE];

  DEVICE real* at(int row, int column) { return &data[row][column ^ row % 2 * LINE / 2]; }
  DEVICE Strip strip(int row, int column) { return {fetch<RUN>(at(row, column + own_run())), {}}; }
};

struct Shared {
  Stage rings[WARPS][STAGES];
  float parts[WARPS][TOKENS][ROWS];
};

// A block's outputs, from `first` up to `end`, in equal groups of `size`.
struct Groups {
  int first, end, size;

  DEVICE Groups(int n) : first(i64(n) * blockIdx.x / gridDim.x), end(i64(n) * (blockIdx.x + 1) / gridDim.x) {
    size = (end - first - 1) / ((end - first - 1) / OUTPUTS + 1) + 1;
  }

  DEVICE int count() const { return min(size, end - first); }  // in the first group
};

// Copies a warp's stages in their order. Eight lanes take a row, and past k they write zeros.
// A row that does not exist is left as it is, since it reaches only sums that are not used.
struct Loader {
  const real *a, *b;
  int m, n, k;
  Groups groups;
  int row = lane_index() / 8, own = lane_index() % 8 * WIDE, inner = 0;

  template <bool OF_A, bool OF_B>
  DEVICE void next(Stage& stage) {
    int column = inner + LINE * warp_index() + own, rows = groups.count() - row;
    real* to = stage.at(row, own);
    const real* from = b + i64(groups.first + row) * k + column;
#pragma unroll
    for (int i = 0; i < OF_B * ROWS; i += 4)
      if (i % OUTPUTS < rows)
        copy_async<EVICT>(to + i * LINE, from + i64(i % OUTPUTS + i / OUTPUTS * n) * k, column < k);
#pragma unroll
    for (int i = 0; i < OF_A * TOKENS; i += 4)
      if (i + row < m && groups.count() > 0)
        copy_async(to + (ROWS + i) * LINE, a + (i + row) * k + column, column < k);
    if ((inner += WARPS * LINE) >= k) inner = 0, groups.first += groups.size;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 4) thin_matmul(
    const real* a, const real* b, const real* lora_x, const real* lora_w, const real* add,
    real* out, float scale, int m, int n, int k, int rank, int linears, int second, int third) {
  Shared& shared = dynamic_shared<Shared>();
  Stage* ring = shared.rings[warp_index()];
  Groups groups(n);
  Loader loader{a + i64(blockIdx.y) * m * k, b + i64(blockIdx.y) * n * k, m, n, k, groups};
  Loader early = loader;
#pragma unroll 1
  for (int s = 0; s < STAGES; ++s) early.next<false, true>(ring[s]);
  wait_for_earlier_kernels();
#pragma unroll
  for (int s = 0; s < STAGES; ++s) loader.next<true, false>(ring[s]);
  commit_copies_and_wait<0>();

  int token = threadIdx.x / OUTPUTS, i = threadIdx.x % OUTPUTS, g = lane_index() / 4;
  for (int s = 0; groups.count() > 0; groups.first += groups.size) {
    bool writes = token < m && i < groups.count();
    i64 at = (i64(blockIdx.y) * m + token) * n + groups.first + i;
    real addend = writes && add ? add[at] : real{};
    Tile sums[ROWS / 8] = {};
    for (int inner = 0; inner < k; inner += WARPS * LINE) {
      __syncwarp();  // every lane's part of the stage has arrived
#pragma unroll
      for (int c = 0; c < LINE; c += STRIP) {
        Strip tokens = ring[s].strip(ROWS + g % TOKENS, c);
#pragma unroll
        for (int t = 0; t < ROWS / 8; ++t) mma(sums[t], tokens, ring[s].strip(8 * t + g, c));
      }
      __syncwarp();  // and has been read
      loader.next<true, true>(ring[s]);
      commit_copies_and_wait<STAGES - 1>();
      s = s + 1 < STAGES ? s + 1 : 0;
    }

#pragma unroll
    for (int e = 0; e < 2 * ROWS / 8; ++e)
      if (g < TOKENS) shared.parts[warp_index()][g][e / 2 * 8 + column_of(e % 2)] = sums[e / 2][e % 2];
    __syncthreads();  // every warp has given its sums
    auto total = [&](int row) {
      int own = groups.first + i + row / OUTPUTS * n, linear = (own >= second) + (own >= third);
      const real *x = lora_x + (token * linears + linear) * rank, *w = lora_w + own * rank;
      float adapted = 0;
#pragma unroll 2
      for (int r = 0; r < rank; r += RUN) adapted += sum(load<RUN>(x + r) * load<RUN>(w + r));
      auto parts = Values<WARPS>::each([&](int warp) { return shared.parts[warp][token][row]; });
      return Values<1>{sum(parts) + scale * adapted};
    };
    if (writes) {
      Values<1> y = total(i);
      if constexpr (GATED) y = Swiglu<1>(y, total(i + OUTPUTS)).y();
      if constexpr (SQUARED) y = squared_relu(y);
      store(out + at, y + get(&addend));
    }
    __syncthreads();  // and they have been read
  }
}
