// All that the backward of up to three adapters needs of dy, in one pass over it. For each of them:
//
//   dnarrow = scale · dy b;  db = scale · dyᵀ narrow
//
//   dy (m,n): their columns side by side, from 0, `second` and `third` on, in multiples of 8
//   b, db (n,RANK); narrow, dnarrow (m,adapters,RANK). RANK is 8 or 16.
//
// In oracle/ops/lora.py that is the way back through b. The rest are plain products.
//
// A block takes `height` rows of a strip of at most WIDTH of one adapter's columns, and leaves its
// parts of both sums: dnarrow_parts (strips,m,TILE) and db_parts (grid rows,n,TILE).
#include "tile.cuh"

constexpr int THREADS = 128, ROWS = 4 * TILE, WIDTH = FAST ? 512 : 128, HALF = WIDTH / 2;
constexpr int WARP_TILES = HALF / TILE / 4;

// Some rows of a matrix. The padding spreads a column over the banks.
template <int HEIGHT, int COLUMNS>
struct alignas(16) Patch {
  real at[HEIGHT][COLUMNS + 8];

  // Beyond `rows` and `columns` it gets zeros.
  DEVICE void start_copies(const real* from, i64 stride, int rows, int columns) {
    constexpr int RUN = 16 / sizeof(real), LANES = COLUMNS / RUN;
#pragma unroll
    for (int down = 0; down < HEIGHT; down += THREADS / LANES) {
      int i = down + threadIdx.x / LANES, j = threadIdx.x % LANES * RUN;
      bool inside = i < rows && j < columns;
      copy_async(&at[i][j], inside ? from + i * stride + j : from, inside);
    }
  }

  DEVICE Operand tile(int i, int j) const { return read_shared<false>(corner(i, j), COLUMNS + 8); }
  DEVICE Operand turned(int i, int j) const { return read_shared<true>(corner(i, j), COLUMNS + 8); }
  DEVICE Transposed right(int i) const {
    return {read_shared<true, true>(corner(i, 0), COLUMNS + 8)};
  }

 private:
  DEVICE const real* corner(int i, int j) const { return &at[TILE * i][TILE * j]; }
};

// One half of the strip is copied while the other is in use.
struct Shared {
  Patch<ROWS, HALF> dy[2];
  Patch<ROWS, TILE> narrow[2];
  Patch<WIDTH, TILE> b;
};

// An adapter's columns, and which strips they make.
struct Columns {
  int begin = 0, end = 0, first_strip = 0;

  DEVICE Columns(int adapter, int second, int third, int n) {
    for (int i = 0; i <= adapter; ++i)
      first_strip += strips(), begin = end, end = i == 0 ? second : i == 1 ? third : n;
  }

  DEVICE int strips() const { return (end - begin + WIDTH - 1) / WIDTH; }
};

// Grid: the strips by the parts of the rows. Block: THREADS. Dynamic shared memory: `Shared`.
extern "C" __global__ void __launch_bounds__(THREADS, 2) lora_backward(
    const real* dy, const real* narrow, const real* b, float* dnarrow_parts, float* db_parts,
    int m, int n, int second, int third, int adapters, int height) {
  Shared& shared = dynamic_shared<Shared>();
  int strip = blockIdx.x, adapter = 0, warp = warp_index();
  while (strip >= Columns(adapter + 1, second, third, n).first_strip) ++adapter;
  Columns own(adapter, second, third, n);
  int left = own.begin + WIDTH * (strip - own.first_strip), width = min(own.end - left, WIDTH);
  int first = blockIdx.y * height, end = min(first + height, m);

  auto start_copies = [&](int top, int half) {
    const real* corner = dy + i64(top) * n + left + (HALF < width ? HALF * half : 0);
    shared.dy[half].start_copies(corner, n, end - top, width - HALF * half);
    if (half) return;
    const real* from = narrow + (i64(top) * adapters + adapter) * RANK;
    shared.narrow[top / ROWS % 2].start_copies(from, adapters * RANK, end - top, RANK);
  };
  shared.b.start_copies(b + i64(left) * RANK, RANK, width, RANK);
  start_copies(first, 0);

  // For dnarrow a warp has a quarter of the rows, and for db a quarter of each half's columns.
  Tile db[2][WARP_TILES] = {};
  for (int top = first; top < end; top += ROWS) {
    Tile dnarrow{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      wait_for_copies();
      __syncthreads();  // this half has arrived, and the other has been read
      if (top + ROWS * half < end) start_copies(top + ROWS * half, 1 - half);
#pragma unroll
      for (int j = 0; j < HALF / TILE; ++j)
        mma(dnarrow, shared.dy[half].tile(warp, j), shared.b.right(HALF / TILE * half + j));
#pragma unroll
      for (int i = 0; i < ROWS / TILE; ++i) {
        Transposed right = shared.narrow[top / ROWS % 2].right(i);
#pragma unroll
        for (int j = 0; j < WARP_TILES; ++j)
          mma(db[half][j], shared.dy[half].turned(i, WARP_TILES * warp + j), right);
      }
    }
    int row = top + TILE * warp;
    write_tile(dnarrow_parts + (i64(strip) * m + row) * TILE, TILE, dnarrow, end - row);
  }

#pragma unroll
  for (int t = 0; t < 2 * WARP_TILES; ++t) {
    int half = t / WARP_TILES, j = t % WARP_TILES;
    int column = HALF * half + TILE * (WARP_TILES * warp + j);
    float* to = db_parts + (i64(blockIdx.y) * n + left + column) * TILE;
    write_tile(to, TILE, db[half][j], width - column);
  }
}

// Adds up the parts, of which db has `parts`. If `accumulate`, db is added to.
// Grid: a thread for every four elements, of dnarrow and then of db.
extern "C" __global__ void lora_backward_sums(
    const float* dnarrow_parts, const float* db_parts, real* dnarrow, float* db, float scale,
    int m, int n, int second, int third, int adapters, int parts, int accumulate) {
  i64 element = 4 * (i64(blockIdx.x) * blockDim.x + threadIdx.x), row = element / RANK;
  auto total = [&](const float* first, int count, i64 rows) {
    Values<4> sum{};
#pragma unroll 8
    for (int i = 0; i < count; ++i) sum += load<4>(first + i * rows * TILE + element % RANK);
    return sum * scale;
  };
  if (i64 column = row - i64(m) * adapters; column < 0) {
    Columns own(u32(row) % adapters, second, third, n);
    i64 first = i64(own.first_strip) * m + u32(row) / adapters;
    store(dnarrow + element, total(dnarrow_parts + first * TILE, own.strips(), m));
  } else if (column < n) {
    float* to = db + column * RANK + element % RANK;
    Values<4> before = accumulate ? load<4>(to) : Values<4>{};
    store(to, before + total(db_parts + column * TILE, parts, n));
  }
}
