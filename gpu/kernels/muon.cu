// Muon's elementwise work, before, between and after the matmuls of Newton-Schulz.
//
//   grad, m, weight, rounded, direction, orthogonal (count): any run of a matrix's elements
//   x, out (K, size): a stack of K matrices; gram (K, side, side)
//
// No tensor need be aligned: those that are move in wide accesses.
#include "reduce.cuh"
#include "step.cuh"

template <int n, typename Element>
DEVICE bool is_wide(const Element* at, i64 left) {
  return left >= n && (unsigned long long)at % alignof(Packed<Element, n>) == 0;
}

// The next n elements, or the `left` that there are, if any, and then zeros.
template <int n, typename Element>
DEVICE Values<n> load_some(const Element* from, i64 left) {
  if (is_wide<n>(from, left)) return load<n>(from);
  return Values<n>::each([&](int e) { return e < left ? get(from + e) : 0; });
}

template <int n, typename Element>
DEVICE void store_some(Element* to, Values<n> x, i64 left) {
  if (is_wide<n>(to, left)) return store(to, x);
#pragma unroll
  for (int e = 0; e < n; ++e)
    if (e < left) put(to + e, x[e]);
}

// Moves m towards the clipped gradient, and gives Nesterov's direction. A skipped step leaves m,
// and gives that. Grid: a thread for every 4 elements.
extern "C" __global__ void muon_momentum(
    const float* grad, const float* verdict, const float* factors, float* m, real* direction,
    float rate, i64 count) {
  i64 i = 4 * (i64(blockIdx.x) * blockDim.x + threadIdx.x), left = count - i;
  Values<4> mean = load_some<4>(m + i, left), g = load_some<4>(grad + i, left) * factors[CLIP];
  if (!verdict[APPLIED]) g = mean;
  mean += (g - mean) * rate;
  store_some(m + i, mean, left);
  store_some(direction + i, mean + (g - mean) * rate, left);
}

// squares (shares, K) = the sum of squares of each share of each matrix.
// Grid: K * shares; whole warps.
extern "C" __global__ void muon_measure(const real* x, float* squares, i64 size, int shares) {
  i64 k = blockIdx.x / shares, share = blockIdx.x % shares, step = 8 * i64(shares) * blockDim.x;
  Values<8> total{};
#pragma unroll 4
  for (i64 i = 8 * (share * blockDim.x + threadIdx.x); i < size; i += step) {
    Values<8> some = load_some<8>(x + k * size + i, size - i);
    total += some * some;
  }
  float block_total = across_block<Sum>(sum(total));
  if (threadIdx.x == 0) squares[share * (gridDim.x / shares) + k] = block_total;
}

// out = each matrix with the Frobenius norm `norm`, or less if its own is below `least_norm`.
// squares (K). Grid: K * shares, with a thread for every 8 elements of a matrix.
extern "C" __global__ void muon_normalize(
    const real* x, const float* squares, real* out, float norm, float least_norm, i64 size,
    int shares) {
  i64 k = blockIdx.x / shares, i = 8 * (i64(blockIdx.x % shares) * blockDim.x + threadIdx.x);
  Values<8> some = load_some<8>(x + k * size + i, size - i);
  store_some(out + k * size + i, some * (norm / fmaxf(sqrtf(squares[k]), least_norm)), size - i);
}

// Adds `shift` to the diagonals. Grid: a thread for each of the `rows`, which are K * side.
extern "C" __global__ void muon_shift(real* gram, float shift, i64 rows, int side) {
  i64 row = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (row >= rows) return;
  real* diagonal = gram + row * side + row % side;
  put(diagonal, get(diagonal) + shift);
}

// Steps against `scale` times `orthogonal`. With FAST, `rounded` gets the weights in bfloat16, in
// a skipped step too. Grid: a thread for every 4 elements.
extern "C" __global__ void muon_update(
    const real* orthogonal, const double* settings, const float* verdict, float* weight,
    real* rounded, float scale, float lr_scale, int decays, i64 count) {
  i64 i = 4 * (i64(blockIdx.x) * blockDim.x + threadIdx.x), left = count - i;
  Values<4> w = load_some<4>(weight + i, left), step = load_some<4>(orthogonal + i, left) * scale;
  if (verdict[APPLIED]) w = descend(w, step, settings, lr_scale, decays);
  store_some(weight + i, w, left);
  if (FAST) store_some(rounded + i, w, left);
}
