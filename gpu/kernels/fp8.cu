// Quantises a matrix (rows, C) to FP8, transposes it and decodes it. fp8.cuh has the format.
//
// A block takes one tile, and each thread a square of RUN x RUN. Unless it is ALIGNED, C may be any
// size, and rows of `real` are moved an element at a time.
//
// Grid: the tiles, row by row. Block: THREADS.
#include "fp8.cuh"

constexpr int THREADS = BLOCK_LANES * BLOCK_LANES;

using Run = Values<RUN>;

// This thread's place in the tile `down`, `across`. Its square begins at `top`, `left`.
struct Place {
  i64 rows, top;
  int C, down, across, r, c, left;

  DEVICE Place(i64 rows, int C)
      : rows(rows), C(C), down(blockIdx.x / blocks_in(C)), across(blockIdx.x % blocks_in(C)),
        r(threadIdx.x / BLOCK_LANES), c(threadIdx.x % BLOCK_LANES) {
    top = i64(down) * FP8_BLOCK + RUN * r, left = across * FP8_BLOCK + RUN * c;
  }

  DEVICE bool has_row(int i) const { return top + i < rows; }
  DEVICE i64 code(int i) const { return (top + i) * blocks_in(C) * FP8_BLOCK + left; }
  DEVICE i64 scale(int i) const { return across * rows + top + i; }

  // Row i of the square, with zeros beyond the matrix.
  DEVICE Packed<real, RUN> fetch_row(const real* x, int i) const {
    Packed<real, RUN> run{};
    const real* from = x + (top + i) * C + left;
    if (!has_row(i) || left >= C) return run;
    if (ALIGNED) return fetch<RUN>(from);
    auto element = [&](int j) { return left + j < C ? get(from + j) : 0; };
#pragma unroll
    for (int j = 0; j < RUN; j += 2) run.pairs[j / 2] = Pair<real>::of(element(j), element(j + 1));
    return run;
  }

  DEVICE void store_row(real* x, int i, Run run) const {
    real* to = x + (top + i) * C + left;
    if (ALIGNED && left < C) return store(to, run);
#pragma unroll
    for (int j = 0; j < RUN; ++j)
      if (left + j < C) put(to + j, run[j]);
  }

  // Writes the tile of the transposed matrix, given row(i) of each square, ready to be rounded.
  template <typename F>
  DEVICE void write_transposed(u8* codes, float* scales, F row, float scale) const {
    __shared__ Codes runs[FP8_BLOCK][BLOCK_LANES];  // swizzled against bank conflicts
#pragma unroll
    for (int j = 0; j < RUN; ++j)
      runs[RUN * c + j][r ^ c] = Codes::of(Run::each([&](int i) { return row(i)[j]; }));
    __syncthreads();
    i64 first = across * FP8_BLOCK, width = i64(blocks_in(rows)) * FP8_BLOCK;
#pragma unroll
    for (int j = 0; j < RUN; ++j) {
      i64 own = first + RUN * r + j;
      u8* to = codes + own * width + i64(down) * FP8_BLOCK + RUN * c;
      if (own < C) runs[RUN * r + j][c ^ r].put(to);
    }
    if (threadIdx.x < FP8_BLOCK && first + threadIdx.x < C)
      scales[i64(down) * C + first + threadIdx.x] = scale;
  }
};

// x becomes `codes` and `scales`, `tiled` or not, and its transpose, always tiled, `t_codes` and
// `t_scales`. Either pair may be null.
extern "C" __global__ void __launch_bounds__(THREADS, 3) fp8_quantize(
    const real* x, u8* codes, float* scales, u8* t_codes, float* t_scales, i64 rows, int C,
    int tiled) {
  Place own(rows, C);
  Packed<real, RUN> square[RUN];
#pragma unroll
  for (int i = 0; i < RUN; ++i) square[i] = own.fetch_row(x, i);
  Run amax = Run::each([&](int i) { return block_amax(unpack(square[i])); });
  float tile_amax = amax[0];
#pragma unroll
  for (int i = 1; i < RUN; ++i) tile_amax = fmaxf(tile_amax, amax[i]);
  if (tiled || t_codes) tile_amax = across_block<Max>(tile_amax);

#pragma unroll
  for (int i = 0; i < RUN; ++i) {
    if (!codes || !own.has_row(i)) break;
    float most = tiled ? tile_amax : amax[i];
    Codes::of(unpack(square[i]) * factor_for(most)).put(codes + own.code(i));
    if (own.c == 0) scales[own.scale(i)] = scale_for(most);
  }
  float factor = factor_for(tile_amax);
  auto scaled = [&](int i) { return unpack(square[i]) * factor; };
  if (t_codes) own.write_transposed(t_codes, t_scales, scaled, scale_for(tile_amax));
}

// The tiled transpose. Each tile takes its largest scale, so a tiled matrix keeps its codes.
extern "C" __global__ void __launch_bounds__(THREADS) fp8_transpose(
    const u8* codes, const float* scales, u8* t_codes, float* t_scales, i64 rows, int C) {
  Place own(rows, C);
  Codes square[RUN];
#pragma unroll
  for (int i = 0; i < RUN; ++i)
    square[i] = own.has_row(i) ? Codes::at(codes + own.code(i)) : Codes{};
  // Of the lanes that share RUN rows, each divides for one.
  float scale = own.has_row(own.c % RUN) ? scales[own.scale(own.c % RUN)] : 0;
  float largest = across_block<Max>(scale), share = scale / largest;
  int first = lane_index() - own.c;
  Run shares = Run::each([&](int i) { return __shfl_sync(ALL_LANES, share, first + i); });
  auto shrunk = [&](int i) { return square[i].values() * shares[i]; };
  own.write_transposed(t_codes, t_scales, shrunk, largest);
}

extern "C" __global__ void __launch_bounds__(THREADS) fp8_decode(
    const u8* codes, const float* scales, real* x, i64 rows, int C) {
  Place own(rows, C);
#pragma unroll
  for (int i = 0; i < RUN; ++i)
    if (own.has_row(i))
      own.store_row(x, i, Codes::at(codes + own.code(i)).values() * scales[own.scale(i)]);
}
