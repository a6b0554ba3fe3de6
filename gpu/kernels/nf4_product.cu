// A product with a 4-bit matrix, which is decoded on chip. It pays where rows are few.
//
//   a (m,k) b, where b is stored as (n,k) if TRANSPOSED, and else as (k,n), in rows of whole blocks
//   packed, scales, values: as in nf4.cu
//   partial (parts,m,n): the sum over k is cut into parts of `depth`, so that the card is full
//
// Grid: the tiles of ROWS x COLUMNS, by the parts. Block: THREADS. Dynamic shared memory: `Shared`.
#include "nf4.cuh"
#include "tile.cuh"

// Four warps in a square, each with SIDE x SIDE tiles.
constexpr int THREADS = 128, SIDE = FAST ? 4 : 2;
constexpr int ROWS = 2 * SIDE * TILE, COLUMNS = ROWS;
constexpr int STRIDE = BLOCK + 8;  // the padding spreads a column over the banks

// BLOCK inner indices. Each row of b is one of NF4's blocks, and thread i decodes row i.
struct alignas(16) Stage {
  real a[ROWS][STRIDE], b[COLUMNS][STRIDE];

  // Inner indices 16t on by the columns from `left` on.
  DEVICE Transposed b_tile(int t, int left) const {
    if (TRANSPOSED) return {read_shared<false, true>(&b[left][TILE * t], STRIDE)};
    return {read_shared<true, true>(&b[left / BLOCK * BLOCK + TILE * t][left % BLOCK], STRIDE)};
  }
};

struct Shared {
  Stage stages[2];
  float table[16];
};

struct alignas(16) Codes {
  u32 runs[BLOCK / RUN];
};

extern "C" __global__ void __launch_bounds__(THREADS, 2) nf4_product(
    const real* a, const u8* packed, const float* scales, const float* values, float* partial,
    int m, int n, int k, int depth) {
  Shared& shared = dynamic_shared<Shared>();
  int across = (n - 1) / COLUMNS + 1, own = threadIdx.x;
  int top = blockIdx.x / across * ROWS, left = blockIdx.x % across * COLUMNS;
  int begin = blockIdx.y * depth, end = min(begin + depth, k);

  // Outside the matrices a is zero, and b has the scale zero.
  Codes codes{};
  float scale;
  auto fetch_stage = [&](int inner, Stage& stage) {
    constexpr int WIDE = 16 / sizeof(real), LANES = BLOCK / WIDE;
#pragma unroll
    for (int down = 0; down < ROWS; down += THREADS / LANES) {
      int i = down + own / LANES, j = own % LANES * WIDE;
      bool inside = top + i < m && inner + j < k;
      copy_async(&stage.a[i][j], inside ? a + i64(top + i) * k + inner + j : a, inside);
    }
    int row = TRANSPOSED ? left + own : inner + own % BLOCK;
    int column = TRANSPOSED ? inner : left + own / BLOCK * BLOCK, width = TRANSPOSED ? k : n;
    i64 block = (i64(row) * width + column) / BLOCK;
    scale = 0;
    if (own < COLUMNS && row < (TRANSPOSED ? n : k) && column < width)
      codes = reinterpret_cast<const Codes*>(packed)[block], scale = scales[block];
  };

  fetch_stage(begin, shared.stages[0]);
  if (own < 16) shared.table[own] = values[own];
  __syncthreads();  // the table is there

  int warp_top = warp_index() / 2 * SIDE * TILE, warp_left = warp_index() % 2 * SIDE * TILE;
  Tile sums[SIDE][SIDE] = {};
  for (int inner = begin, turn = 0; inner < end; inner += BLOCK, turn ^= 1) {
    Stage& stage = shared.stages[turn];
#pragma unroll
    for (int r = 0; r < BLOCK / RUN; ++r)
      if (own < COLUMNS) store(&stage.b[own][RUN * r], decoded(codes.runs[r], scale, shared.table));
    wait_for_copies();
    __syncthreads();  // this stage is whole, and the other has been read
    if (inner + BLOCK < end) fetch_stage(inner + BLOCK, shared.stages[turn ^ 1]);
    if (top + warp_top >= m) continue;
#pragma unroll(FAST ? BLOCK / TILE : 1)
    for (int t = 0; t < BLOCK / TILE; ++t) {
      Transposed right[SIDE];
#pragma unroll
      for (int j = 0; j < SIDE; ++j) right[j] = stage.b_tile(t, warp_left + TILE * j);
#pragma unroll
      for (int i = 0; i < SIDE; ++i) {
        Operand rows = read_shared<false>(&stage.a[warp_top + TILE * i][TILE * t], STRIDE);
#pragma unroll
        for (int j = 0; j < SIDE; ++j) mma(sums[i][j], rows, right[j]);
      }
    }
  }

#pragma unroll
  for (int i = 0; i < SIDE; ++i) {
#pragma unroll
    for (int j = 0; j < SIDE; ++j) {
      int row = top + warp_top + TILE * i, column = left + warp_left + TILE * j;
      if (column < n)
        write_tile(partial + (i64(blockIdx.y) * m + row) * n + column, n, sums[i][j], m - row);
    }
  }
}

// out = the sum of the parts + add, which may be null. A thread takes 4 of the `count` elements.
extern "C" __global__ void nf4_product_sum(
    const float* partial, const real* add, real* out, int parts, i64 count) {
  i64 first = 4 * (i64(blockIdx.x) * blockDim.x + threadIdx.x);
  if (first >= count) return;
  Values<4> total = add ? load<4>(add + first) : Values<4>{};
#pragma unroll 8
  for (int part = 0; part < parts; ++part) total += load<4>(partial + part * count + first);
  store(out + first, total);
}
