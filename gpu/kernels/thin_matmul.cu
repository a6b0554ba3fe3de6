// A matmul for up to MOST_TOKENS rows, which takes about as long as reading the matrix.
//
//   out = activation(a bᵀ + the adapter's term) + add
//
//   a (batch, m, k), k a multiple of RUN; b (batch, n, k); add, or null, and out (batch, m, n)
//   With GATED, b has 2n rows, gate above up, and the activation is swiglu.cuh's.
//
// The adapter, unless its rank is 0: b's rows from `second` on and from `third` on belong to other
// linears. Row i of linear j gains scale · lora_x[:, j, :] · lora_w[i].
//
//   lora_x (m, linears, rank); lora_w (b's rows, rank). The rank is a multiple of RUN.
//
// Blocks are small, so that even a narrow matrix spreads evenly over the processors.
//
// Grid: a block for every ROWS rows of b, by the batch. Block: THREADS, whose warps divide k.
#include "direct_tiles.cuh"
#include "squared_relu.cuh"
#include "swiglu.cuh"

constexpr int THREADS = 256, PARTS = THREADS / 32, MOST_TOKENS = TILE / 2, ROWS = TILE / 2;
constexpr int OUTPUTS = GATED ? ROWS / 2 : ROWS;  // of a block, for each token
constexpr int DEPTH = FAST ? 10 : 4;              // strips of b that are in flight together

extern "C" __global__ void __launch_bounds__(THREADS, 3) thin_matmul(
    const real* a, const real* b, const real* lora_x, const real* lora_w, const real* add,
    real* out, float scale, int m, int n, int k, int rank, int linears, int second, int third) {
  __shared__ float parts[PARTS][MOST_TOKENS][ROWS];
  int first = blockIdx.x * OUTPUTS, g = lane_index() / 4;
  auto row_of_b = [&](int row) -> i64 { return first + row % OUTPUTS + row / OUTPUTS * n; };
  a += (i64(blockIdx.y) * m + g) * k, b += (i64(blockIdx.y) * n + row_of_b(g)) * k;

  int inner = warp_index() * DEPTH * STRIP;
  auto strip = [&](bool exists, const real* row, int i) {
    int column = inner + i * STRIP + own_run();
    return Strip{fetch_if(exists && column < k, row + column), {}};
  };
  Strip strips[DEPTH];
  auto fetch_strips = [&] {
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) strips[i] = strip(first + g % OUTPUTS < n, b, i);
  };
  fetch_strips();
  wait_for_earlier_kernels();

  int token = threadIdx.x / OUTPUTS, output = threadIdx.x % OUTPUTS;
  bool writes = token < m && first + output < n;
  i64 at = (i64(blockIdx.y) * m + token) * n + first + output;
  real addend = writes && add ? add[at] : real{};
  Tile sums{};
  for (; inner < k; inner += PARTS * DEPTH * STRIP, fetch_strips()) {
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) mma(sums, strip(g < m, a, i), strips[i]);
  }
  parts[warp_index()][g][column_of(0)] = sums[0], parts[warp_index()][g][column_of(1)] = sums[1];
  __syncthreads();
  if (!writes) return;

  auto total = [&](int row) {
    i64 own = row_of_b(row);
    const real* x = lora_x + (token * linears + (own >= second) + (own >= third)) * rank;
    float adapted = 0;
#pragma unroll 2
    for (int r = 0; r < rank; r += RUN)
      adapted += sum(load<RUN>(x + r) * load<RUN>(lora_w + own * rank + r));
    auto each = Values<PARTS>::each([&](int part) { return parts[part][token][row]; });
    return Values<1>{sum(each) + scale * adapted};
  };
  Values<1> y = total(output);
  if constexpr (GATED) y = Swiglu<1>(y, total(output + OUTPUTS)).y();
  if constexpr (SQUARED) y = squared_relu(y);
  store(out + at, y + get(&addend));
}
