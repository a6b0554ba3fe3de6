// A matmul for up to MOST_ROWS tokens, which takes as long as reading the matrix.
//
//   out = activation(a bᵀ + the adapter's term) + add
//
//   a (batch, m, k), k a multiple of RUN; b (batch, n, k); add, or null, and out (batch, m, n)
//   With GATED, b has 2n rows, gate above up, and the activation is swiglu.cuh's.
//
// The adapter, unless null: b's rows from `second` on and from `third` on belong to further
// linears. Row i of linear j gains scale · lora_x[:, j, :] · lora_w[i].
//
//   lora_x (m, linears, rank); lora_w (b's rows, rank)
//
// Grid: a block for each TILE of b's rows, by the batch. Block: THREADS, whose warps divide k.
#include "direct_tiles.cuh"
#include "squared_relu.cuh"
#include "swiglu.cuh"

constexpr int THREADS = 32 * PARTS, MOST_ROWS = TILE / 2;
constexpr int OUTPUTS = GATED ? TILE / 2 : TILE;  // of a block, for each token

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) thin_matmul(
    const real* a, const real* b, const real* lora_x, const real* lora_w, const real* add,
    real* out, float scale, int m, int n, int k, int rank, int linears, int second, int third) {
  __shared__ float parts[PARTS][MOST_ROWS][TILE];
  int first = blockIdx.x * OUTPUTS, g = lane_index() / 4;
  auto row_of_b = [&](int i) { return min(first + i % OUTPUTS, n - 1) + i / OUTPUTS * n; };
  a += (i64(blockIdx.y) * m + g) * k, b += i64(blockIdx.y) * n * k;
  const real *top = b + i64(row_of_b(g)) * k, *bottom = b + i64(row_of_b(g + 8)) * k;

  // DEPTH strips are in flight together. The first set out before `a` is ready.
  constexpr int STRIDE = PARTS * DEPTH * STRIP;
  Strip strips[DEPTH];
  int begin = warp_index() * DEPTH * STRIP;
  auto column = [&](int i) { return begin + i * STRIP + own_run(); };
  auto fetch_strips = [&] {
#pragma unroll
    for (int i = 0; i < DEPTH; ++i)
      strips[i] = {fetch_if(column(i) < k, top + column(i)),
                   fetch_if(column(i) < k, bottom + column(i))};
  };
  fetch_strips();
  for (int c = STRIDE + threadIdx.x / TILE * 64; c < min(k, AHEAD); c += THREADS / TILE * 64)
    prefetch(b + i64(row_of_b(threadIdx.x % TILE)) * k + c);
  wait_for_earlier_kernels();

  Tile sums{};
  while (begin < k) {
    Packed<real, RUN> tokens[DEPTH];
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) tokens[i] = fetch_if(g < m && column(i) < k, a + column(i));
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) mma(sums, strips[i], Strip{tokens[i], {}});
    begin += STRIDE;
    fetch_strips();
  }
#pragma unroll
  for (int e = 0; e < 4; ++e) parts[warp_index()][column_of(e)][row_of(e)] = sums[e];
  __syncthreads();

  int token = threadIdx.x / OUTPUTS, i = threadIdx.x % OUTPUTS;
  if (token >= m || first + i >= n) return;
  auto total = [&](int i) {
    float adapted = 0;
    int row = row_of_b(i), linear = (row >= second) + (row >= third);
#pragma unroll 8
    for (int r = 0; r < rank; ++r)
      adapted += get(lora_x + (token * linears + linear) * rank + r) * get(lora_w + row * rank + r);
    auto own = Values<PARTS>::each([&](int warp) { return parts[warp][token][i]; });
    return Values<1>{sum(own) + scale * adapted};
  };
  i64 at = (i64(blockIdx.y) * m + token) * n + first + i;
  Values<1> y = total(i);
  if (GATED) y = Swiglu<1>(y, total(i % OUTPUTS + TILE / 2)).y();
  if (SQUARED) y = squared_relu(y);
  store(out + at, add ? y + load<1>(add + at) : y);
}
