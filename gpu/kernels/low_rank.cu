// The time mix's low-rank projections in a decoding step, all in two launches.
//
//   shifted (6, m, C): the token shifts, for r, k, v, w, a and g
//   w1, a1, g1, v1 (C, rank); w2, a2, g2, v2 (rank, C). Ranks and C are multiples of RUN.
//   hidden (letters, m, widest rank); out (letters, m, C): for w, a, g and, but in layer 0, v
//
// A block takes TOKENS rows. PARTS of its warps divide the sum for a strip of columns, and the
// others take further strips.
//
// Grid: the blocks of rows times those of the widest result, by the letters. Block: THREADS.
#include "direct_tiles.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32, TILES = (TOKENS - 1) / TILE + 1;
constexpr int DEPTH = FAST ? 4 / TILES : 1;  // strips of the sum that are in flight together
constexpr int DOWN_PARTS = WARPS, UP_PARTS = 2 / TILES;

template <typename T>
DEVICE T of_letter(T w, T a, T g, T v) {
  return blockIdx.y == 0 ? w : blockIdx.y == 1 ? a : blockIdx.y == 2 ? g : v;
}

// A block's part of x (m, k) times a matrix (k, n). Its first rows set out when this is made.
template <int PARTS>
struct Product {
  static constexpr int COLUMNS = WARPS / PARTS * STRIP;
  const real* matrix;
  int m, k, n, top, left, inner = warp_index() % PARTS * DEPTH * STRIP;
  Strip rows[DEPTH][2];

  DEVICE Product(const real* matrix, int m, int k, int n) : matrix(matrix), m(m), k(k), n(n) {
    int down = (m - 1) / TOKENS + 1;
    top = blockIdx.x % down * TOKENS, left = blockIdx.x / down * COLUMNS;
    fetch_rows();
    for (int i = threadIdx.x; i < k * COLUMNS / STRIP; i += THREADS) {  // the later ones too
      int row = i / (COLUMNS / STRIP), column = left + i % (COLUMNS / STRIP) * STRIP;
      if (row >= PARTS * DEPTH * STRIP && column < n) prefetch(matrix + row * n + column);
    }
  }

  // The matrix's rows are permuted as the columns of x's strips are.
  DEVICE void fetch_rows() {
    int column = left + warp_index() / PARTS * STRIP + own_run(), g = lane_index() / 4;
    auto run = [&](int row) { return fetch_if(row < k && column < n, matrix + row * n + column); };
#pragma unroll
    for (int i = 0; i < 2 * DEPTH; ++i) {
      int row = inner + i / 2 * STRIP + g / 2 * RUN + i % 2 * 4 + g % 2;
      rows[i / 2][i % 2] = {run(row), run(row + 2)};
    }
  }

  // Stores f of the sums in y. The rows of x and of y are so far apart.
  template <typename F>
  DEVICE void multiply(const real* x, int x_stride, real* y, int y_stride, F f) {
    __shared__ Packed<float, RUN> parts[WARPS][TOKENS][STRIP / RUN];
    if (left >= n) return;
    Tile sums[TILES][2] = {};
    for (; inner < k; inner += PARTS * DEPTH * STRIP, fetch_rows()) {
      Strip tokens[DEPTH][TILES];
#pragma unroll
      for (int i = 0; i < DEPTH * TILES; ++i) {
        int token = i % TILES * TILE + row_of(0), column = inner + i / TILES * STRIP + own_run();
        auto run = [&](int row) {
          return fetch_if(row < min(TOKENS, m - top) && column < k,
                          x + (top + row) * x_stride + column);
        };
        tokens[i / TILES][i % TILES] = {run(token), run(token + 8)};
      }
#pragma unroll
      for (int i = 0; i < 4 * DEPTH; ++i) {
        Operand right = rows[i / 4][i / 2 % 2][i % 2].t();
#pragma unroll
        for (int t = 0; t < TILES; ++t) mma(sums[t][i % 2], tokens[i / 4][t][i / 2 % 2], right.t());
      }
    }
#pragma unroll
    for (int r = 0; r < TOKENS / 8; ++r) {
      auto& part = parts[warp_index()][8 * r + row_of(0)][lane_index() % 4];
      store(&part.pairs[0].first, run_of(sums[r / 2], r % 2));
    }
    __syncthreads();
    for (int i = threadIdx.x; i < TOKENS * COLUMNS / RUN; i += THREADS) {
      int row = i / (COLUMNS / RUN), column = i % (COLUMNS / RUN) * RUN;
      Values<RUN> total{};
#pragma unroll
      for (int part = 0; part < PARTS; ++part)
        total += unpack(parts[column / STRIP * PARTS + part][row][column % STRIP / RUN]);
      if (top + row < m && left + column < n)
        store(y + (top + row) * y_stride + left + column, f(total));
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2) low_rank_down(
    const real* shifted, const real* w1, const real* a1, const real* g1, const real* v1,
    real* hidden, int w_rank, int a_rank, int g_rank, int v_rank, int widest, int m, int C) {
  int rank = of_letter(w_rank, a_rank, g_rank, v_rank);
  Product<DOWN_PARTS> product(of_letter(w1, a1, g1, v1), m, C, rank);
  wait_for_earlier_kernels();
  const real* x = shifted + of_letter(3, 4, 5, 2) * m * C;
  product.multiply(x, C, hidden + blockIdx.y * m * widest, widest, [](Values<RUN> y) {
    return of_letter(map(y, [](float e) { return tanhf(e); }), y, sigmoid(y), y);
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) low_rank_up(
    const real* hidden, const real* w2, const real* a2, const real* g2, const real* v2,
    real* out, int w_rank, int a_rank, int g_rank, int v_rank, int widest, int m, int C) {
  int rank = of_letter(w_rank, a_rank, g_rank, v_rank);
  Product<UP_PARTS> product(of_letter(w2, a2, g2, v2), m, rank, C);
  wait_for_earlier_kernels();
  const real* x = hidden + blockIdx.y * m * widest;
  product.multiply(x, widest, out + blockIdx.y * m * C, C, [](Values<RUN> y) { return y; });
}
