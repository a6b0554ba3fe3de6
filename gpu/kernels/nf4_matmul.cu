// The portable matmul with an NF4 matrix. nf4_matmul.cuh has its contract.
#include "nf4_matmul.cuh"

constexpr int THREADS = 128, COLUMNS = 128, ROW_TILES = FAST ? 8 : 4, ROWS = TILE * ROW_TILES;

struct Stage {
  real a[ROWS][BLOCK + 8];  // padded against bank conflicts
  Codes<COLUMNS> b;
};

// Double-buffered: one stage is loaded while the other is in use.
struct Shared {
  Stage stages[2];
  float table[16];
};

// Grid: ceil(all steps / share). Block: THREADS. Dynamic shared memory: `Shared`.
extern "C" __global__ void __launch_bounds__(THREADS, 2) nf4_matmul(
    const real* a, const u8* packed, const float* scales, const float* values, float* partial,
    int m, int n, int k, int share) {
  Shared& shared = dynamic_shared<Shared>();
  Steps<ROWS, COLUMNS> step(m, n, k, share);
  auto start_copies = [&](Stage& stage) {
    constexpr int WIDE = 16 / sizeof(real), LANES = BLOCK / WIDE;
#pragma unroll
    for (int down = 0; down < ROWS; down += THREADS / LANES) {
      int i = down + threadIdx.x / LANES, j = threadIdx.x % LANES * WIDE;
      bool inside = step.top() + i < m && step.inner + j < k;
      copy_async(&stage.a[i][j], inside ? a + i64(step.top() + i) * k + step.inner + j : a, inside);
    }
    stage.b.start_copies(packed, scales, n, k, step.left(), step.inner);
  };

  start_copies(shared.stages[0]);
  if (threadIdx.x < 16) shared.table[threadIdx.x] = values[threadIdx.x];
  for (int buffer = 0; step.left_to_do;) {
    float* to = partial + step.part() + 32 * warp_index() + 4 * column_of(0);
    int rows = m - step.top();
    Tile sums[ROW_TILES][2] = {};
    for (bool more = true; more; buffer ^= 1) {
      wait_for_copies();
      __syncthreads();  // this stage has arrived, and the other has been read
      more = step.advance();
      if (step.left_to_do) start_copies(shared.stages[buffer ^ 1]);
      const Stage& stage = shared.stages[buffer];
#pragma unroll(FAST ? 2 : 1)
      for (int half = 0; half < 2; ++half) {
        Operand right[2][2];
        stage.b.decode(right, warp_index(), half, shared.table);
#pragma unroll
        for (int t = 0; t < 2; ++t) {
#pragma unroll
          for (int i = 0; i < ROW_TILES; ++i) {
            Operand left = read_shared<false>(&stage.a[TILE * i][32 * half + TILE * t], BLOCK + 8);
            mma(sums[i][0], left, right[t][0].t()), mma(sums[i][1], left, right[t][1].t());
          }
        }
      }
    }
#pragma unroll
    for (int e = 0; e < 4 * ROW_TILES; ++e) {
      int row = e / 4 * TILE + row_of(e % 4);
      auto run = Values<4>::each([&](int c) { return sums[e / 4][c / 2][c % 2 * 4 + e % 4]; });
      if (row < rows) store(to + row * COLUMNS + e % 2 * 4, run);
    }
  }
}

// Stream-K's fix-up: out (m,n) = each tile's parts + add, which may be null. A tile has `columns`.
// Grid: the rows by as many blocks as a row needs. A thread takes four columns.
extern "C" __global__ void nf4_matmul_sum(
    const float* partial, const real* add, real* out, int n, int k, int share, int columns) {
  int row = blockIdx.x, column = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (column >= n) return;
  int steps = (k - 1) / BLOCK + 1, tile = row / ROWS * ((n - 1) / columns + 1) + column / columns;
  partial += (i64(tile) * ROWS + row % ROWS) * columns + column % columns;
  Values<4> total = add ? load<4>(add + i64(row) * n + column) : Values<4>{};
  int first = tile * steps / share, last = ((tile + 1) * steps - 1) / share;
#pragma unroll 8
  for (int block = first; block <= last; ++block)
    total += load<4>(partial + i64(block) * ROWS * columns);
  store(out + i64(row) * n + column, total);
}
