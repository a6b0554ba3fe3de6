// The time mix's low-rank projections for a few tokens, all in two launches.
//
//   shifted (6, m, C): the token shifts, for r, k, v, w, a and g
//   w1, a1, g1, v1 (C, rank); w2, a2, g2, v2 (rank, C). Ranks and C are multiples of RUN.
//   hidden (letters, m, widest rank); out (letters, m, C): for w, a, g and, but in layer 0, v
//
// Grid: m times the blocks that the widest result needs, by the letters. Block: THREADS.
#include "reduce.cuh"
#include "run.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32, DEPTH = 8;
constexpr int UP_LANES = 8;  // `low_rank_down` has few columns, so its blocks take a single run

enum Letter { W, A, G, V };

template <typename T>
DEVICE T of_letter(T w, T a, T g, T v) {
  return blockIdx.y == W ? w : blockIdx.y == A ? a : blockIdx.y == G ? g : v;
}

// A block's columns of x (k) times a matrix (k, n). LANES threads take the runs of a row, and the
// others further rows. The first DEPTH runs of each set out when it is made.
template <int LANES>
struct Columns {
  static constexpr int ROWS = THREADS / LANES;
  const real* matrix;
  int k, n, left, own = threadIdx.x % LANES * RUN, top = threadIdx.x / LANES;
  Packed<real, RUN> runs[DEPTH];

  DEVICE Columns(const real* matrix, int k, int n, int tile)
      : matrix(matrix), k(k), n(n), left(tile * LANES * RUN) {
    fetch_runs();
  }

  DEVICE int row(int i) const { return top + i * ROWS; }

  DEVICE void fetch_runs() {
#pragma unroll
    for (int i = 0; i < DEPTH; ++i)
      runs[i] = fetch_if(row(i) < k && left + own < n, matrix + row(i) * n + left + own);
  }

  // Calls write(column, sum) for each of them.
  template <typename Element, typename F>
  DEVICE void multiply(const Element* x, F write) {
    __shared__ float parts[WARPS][LANES * RUN];
    Values<RUN> sums{};
    for (; top < k; top += DEPTH * ROWS, fetch_runs()) {
      auto inputs = Values<DEPTH>::each([&](int i) { return row(i) < k ? get(x + row(i)) : 0; });
#pragma unroll
      for (int i = 0; i < DEPTH; ++i) sums += inputs[i] * unpack(runs[i]);
    }
#pragma unroll
    for (int distance = LANES; distance < 32; distance *= 2)
      sums += map(sums, [&](float e) { return __shfl_xor_sync(ALL_LANES, e, distance); });
#pragma unroll
    for (int i = 0; i < RUN; ++i)
      if (lane_index() < LANES) parts[warp_index()][own + i] = sums[i];
    __syncthreads();
    if (int c = threadIdx.x; c < LANES * RUN && left + c < n)
      write(left + c, sum(Values<WARPS>::each([&](int warp) { return parts[warp][c]; })));
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) low_rank_down(
    const real* shifted, const real* w1, const real* a1, const real* g1, const real* v1,
    float* hidden, int w_rank, int a_rank, int g_rank, int v_rank, int widest, int m, int C) {
  int token = blockIdx.x % m, rank = of_letter(w_rank, a_rank, g_rank, v_rank);
  const real* x = shifted + (of_letter(3, 4, 5, 2) * m + token) * C;
  Columns<1> columns(of_letter(w1, a1, g1, v1), C, rank, blockIdx.x / m);
  wait_for_earlier_kernels();
  columns.multiply(x, [&](int c, float y) {
    y = of_letter(tanhf(y), y, sigmoid(Values<1>{y})[0], y);
    hidden[(blockIdx.y * m + token) * widest + c] = y;
  });
}

extern "C" __global__ void __launch_bounds__(THREADS) low_rank_up(
    const float* hidden, const real* w2, const real* a2, const real* g2, const real* v2,
    real* out, int w_rank, int a_rank, int g_rank, int v_rank, int widest, int m, int C) {
  int row = blockIdx.y * m + blockIdx.x % m, rank = of_letter(w_rank, a_rank, g_rank, v_rank);
  Columns<UP_LANES> columns(of_letter(w2, a2, g2, v2), rank, C, blockIdx.x / m);
  wait_for_earlier_kernels();
  columns.multiply(hidden + row * widest, [&](int c, float y) { put(out + row * C + c, y); });
}
