// The portable matmul on FP8: out (m,n) = a bᵀ + add, which may be null, or `out` itself.
//
// a (m,k) and the tiled b (n,k) are stored as fp8.cuh says. The tensor cores' sums of FP8 have few
// bits, so they take one block of k at a time, which is then scaled and added up in float32.
// For float32 there are wide_out and wide_add instead, and the other pair is null.
//
// Grid: the output's tiles of FP8_BLOCK squared, row by row. Block: THREADS.
// Dynamic shared memory: `Shared`.
#include "fp8.cuh"
#include "padded_tile.cuh"

static_assert(FAST);

constexpr int THREADS = 256, STEPS = FP8_BLOCK / (2 * TILE);
constexpr int DOWN = 2, ACROSS = 4;  // a warp's Tiles

// A block of k for a tile's rows. Two codes take the place of a bfloat16.
struct Rows : PaddedTile<FP8_BLOCK, FP8_BLOCK / 2> {
  DEVICE void start_loading(const u8* codes, i64 top, i64 rows, int block, int blocks) {
    constexpr int COPIES = FP8_BLOCK / 16;
#pragma unroll
    for (int i = threadIdx.x; i < FP8_BLOCK * COPIES; i += THREADS) {
      i64 row = min(top + i / COPIES, rows - 1);
      const u8* from = codes + (row * blocks + block) * FP8_BLOCK + i % COPIES * 16;
      copy_async(data + i / COPIES * STRIDE + i % COPIES * 8, from, true);
    }
  }
};

struct Shared {
  Rows a[2], b[2];
};

DEVICE void mma_codes(Tile& sum, Operand a, Transposed b) {
  const auto &p = a.quarters, &q = b.of.quarters;
  u32 left[4] = {p[0].bits, p[1].bits, p[2].bits, p[3].bits};
  mma_e4m3(sum.v, left, q[0].bits, q[2].bits);
  mma_e4m3(sum.v + 4, left, q[1].bits, q[3].bits);
}

extern "C" __global__ void __launch_bounds__(THREADS) fp8_matmul(
    const u8* a, const float* a_scales, const u8* b, const float* b_scales, const real* add,
    real* out, const float* wide_add, float* wide_out, i64 m, int n, int k) {
  Shared& shared = dynamic_shared<Shared>();
  int blocks = k / FP8_BLOCK;
  i64 top = i64(blockIdx.x / blocks_in(n)) * FP8_BLOCK;
  int left = blockIdx.x % blocks_in(n) * FP8_BLOCK;
  int first_row = warp_index() / 2 * DOWN, first_column = warp_index() % 2 * ACROSS;
  auto row_at = [&](int r, int e) { return top + TILE * (first_row + r) + row_of(e); };
  auto start_loading = [&](int block) {
    shared.a[block % 2].start_loading(a, top, m, block, blocks);
    shared.b[block % 2].start_loading(b, left, n, block, blocks);
  };

  Tile sums[DOWN][ACROSS] = {};
  start_loading(0);
  for (int block = 0; block < blocks; ++block) {
    Values<2 * DOWN> scales = b_scales[i64(block) * n + left] * Values<2 * DOWN>::each([&](int i) {
      return a_scales[block * m + min(row_at(i / 2, 2 * (i % 2)), m - 1)];
    });
    wait_for_copies();
    __syncthreads();  // this block has arrived, and the one before it has been read
    if (block + 1 < blocks) start_loading(block + 1);
    Operand lefts[DOWN][STEPS];
#pragma unroll
    for (int i = 0; i < DOWN * STEPS; ++i)
      lefts[i / STEPS][i % STEPS] = shared.a[block % 2].left(first_row + i / STEPS, i % STEPS);
#pragma unroll
    for (int c = 0; c < ACROSS; ++c) {
      Tile parts[DOWN] = {};
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        Transposed right = shared.b[block % 2].right<TRANS>(first_column + c, step);
#pragma unroll
        for (int r = 0; r < DOWN; ++r) mma_codes(parts[r], lefts[r][step], right);
      }
#pragma unroll
      for (int r = 0; r < DOWN; ++r)
        sums[r][c] += parts[r] * along_rows(PerRow{scales[2 * r], scales[2 * r + 1]});
    }
  }

#pragma unroll
  for (int i = 0; i < DOWN * ACROSS * Tile::SIZE; ++i) {
    int r = i / Tile::SIZE / ACROSS, c = i / Tile::SIZE % ACROSS, e = i % Tile::SIZE;
    int column = left + TILE * (first_column + c) + column_of(e);
    i64 at = row_at(r, e) * n + column;
    if (row_at(r, e) >= m || column >= n) continue;
    if (out) put(out + at, sums[r][c][e] + (add ? get(add + at) : 0));
    else wide_out[at] = sums[r][c][e] + (wide_add ? wide_add[at] : 0);
  }
}
