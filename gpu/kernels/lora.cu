// LoRA's backward through B, for up to three adapters in one pass over dy. With lora_x = x Aᵀ:
//
//   dlora_x = scale · dy b;  db = scale · dyᵀ lora_x
//
//   dy (m,n): the adapters' columns side by side, from 0, `second` and `third` on (multiples of 8)
//   b, db (n,RANK); lora_x, dlora_x (m,adapters,RANK). RANK is 8 or 16.
//
// The oracle is oracle/ops/lora.py. The backward through A is plain matmuls.
//
// A block takes `height` rows by at most WIDTH of one adapter's columns, and writes partial sums:
// dlora_x_parts (column blocks,m,TILE) and db_parts (row blocks,n,TILE).
#include "tile.cuh"

constexpr int THREADS = 128, ROWS = 4 * TILE, WIDTH = FAST ? 512 : 128, HALF = WIDTH / 2;
constexpr int WARP_TILES = HALF / TILE / 4;

// A tile of a matrix in shared memory, padded against bank conflicts.
template <int HEIGHT, int COLUMNS>
struct alignas(16) SharedTile {
  real at[HEIGHT][COLUMNS + 8];

  // Elements beyond `rows` and `columns` are filled with zeros.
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
  DEVICE Operand tile_t(int i, int j) const { return read_shared<true>(corner(i, j), COLUMNS + 8); }
  DEVICE Transposed right(int i) const {
    return {read_shared<true, true>(corner(i, 0), COLUMNS + 8)};
  }

 private:
  DEVICE const real* corner(int i, int j) const { return &at[TILE * i][TILE * j]; }
};

// Double-buffered: one half of the block's columns is loaded while the other is in use.
struct Shared {
  SharedTile<ROWS, HALF> dy[2];
  SharedTile<ROWS, TILE> lora_x[2];
  SharedTile<WIDTH, TILE> b;
};

// An adapter's range of columns, and the column blocks that cover it.
struct Columns {
  int begin = 0, end = 0, first_block = 0;

  DEVICE Columns(int adapter, int second, int third, int n) {
    for (int i = 0; i <= adapter; ++i)
      first_block += blocks(), begin = end, end = i == 0 ? second : i == 1 ? third : n;
  }

  DEVICE int blocks() const { return (end - begin + WIDTH - 1) / WIDTH; }
};

// Grid: column blocks by row blocks. Block: THREADS. Dynamic shared memory: `Shared`.
extern "C" __global__ void __launch_bounds__(THREADS, 2) lora_backward(
    const real* dy, const real* lora_x, const real* b, float* dlora_x_parts, float* db_parts,
    int m, int n, int second, int third, int adapters, int height) {
  Shared& shared = dynamic_shared<Shared>();
  int block = blockIdx.x, adapter = 0, warp = warp_index();
  while (block >= Columns(adapter + 1, second, third, n).first_block) ++adapter;
  Columns own(adapter, second, third, n);
  int left = own.begin + WIDTH * (block - own.first_block), width = min(own.end - left, WIDTH);
  int first = blockIdx.y * height, end = min(first + height, m);

  auto start_copies = [&](int top, int half) {
    const real* corner = dy + i64(top) * n + left + (HALF < width ? HALF * half : 0);
    shared.dy[half].start_copies(corner, n, end - top, width - HALF * half);
    if (half) return;
    const real* from = lora_x + (i64(top) * adapters + adapter) * RANK;
    shared.lora_x[top / ROWS % 2].start_copies(from, adapters * RANK, end - top, RANK);
  };
  shared.b.start_copies(b + i64(left) * RANK, RANK, width, RANK);
  start_copies(first, 0);

  // For dlora_x a warp has a quarter of the rows, and for db a quarter of each half's columns.
  Tile db[2][WARP_TILES] = {};
  for (int top = first; top < end; top += ROWS) {
    Tile dlora_x{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      wait_for_copies();
      __syncthreads();  // this half has arrived, and the other has been read
      if (top + ROWS * half < end) start_copies(top + ROWS * half, 1 - half);
#pragma unroll
      for (int j = 0; j < HALF / TILE; ++j)
        mma(dlora_x, shared.dy[half].tile(warp, j), shared.b.right(HALF / TILE * half + j));
#pragma unroll
      for (int i = 0; i < ROWS / TILE; ++i) {
        Transposed right = shared.lora_x[top / ROWS % 2].right(i);
#pragma unroll
        for (int j = 0; j < WARP_TILES; ++j)
          mma(db[half][j], shared.dy[half].tile_t(i, WARP_TILES * warp + j), right);
      }
    }
    int row = top + TILE * warp;
    write_tile(dlora_x_parts + (i64(block) * m + row) * TILE, TILE, dlora_x, end - row);
  }

#pragma unroll
  for (int t = 0; t < 2 * WARP_TILES; ++t) {
    int half = t / WARP_TILES, j = t % WARP_TILES;
    int column = HALF * half + TILE * (WARP_TILES * warp + j);
    float* to = db_parts + (i64(blockIdx.y) * n + left + column) * TILE;
    write_tile(to, TILE, db[half][j], width - column);
  }
}

// Reduces the partial sums, of which db has `parts`. If `accumulate`, it adds to db.
// Grid: a thread for every four elements, of dlora_x and then of db.
extern "C" __global__ void lora_backward_sums(
    const float* dlora_x_parts, const float* db_parts, real* dlora_x, float* db, float scale,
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
    i64 first = i64(own.first_block) * m + u32(row) / adapters;
    store(dlora_x + element, total(dlora_x_parts + first * TILE, own.blocks(), m));
  } else if (column < n) {
    float* to = db + column * RANK + element % RANK;
    Values<4> before = accumulate ? load<4>(to) : Values<4>{};
    store(to, before + total(db_parts + column * TILE, parts, n));
  }
}
