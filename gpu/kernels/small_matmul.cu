// A float32 matmul that is too small to repay split.cu's passes. It splits in registers (3xTF32).
//
//   out (batch,m,n) = a (batch,m,k) b (batch,k,n) + add, which may be null, or `out` itself
//
// With TRANSPOSE_A or TRANSPOSE_B that factor's matrices are stored transposed. m, n and k are
// multiples of 4, and no tensor has 2³¹ elements. So that a small output fills the GPU, a tile's
// warps also divide the sum.
//
// Grid: the batch's tiles of HEIGHT x WIDTH, row by row. Block: THREADS.
// Dynamic shared memory: `Shared`.
#include "tile.cuh"

static_assert(!FAST);

constexpr int THREADS = 256, WIDTH = 64, DEPTH = 64;  // a stage's share of k
constexpr int SIDE = 2;                               // a warp has so many Tiles each way
constexpr int ACROSS = WIDTH / (SIDE * TILE), PLACES = HEIGHT / (SIDE * TILE) * ACROSS;
constexpr int PARTS = THREADS / 32 / PLACES;

// DEPTH inner indices of a factor, for COUNT of the output's rows or columns.
template <int COUNT, bool INNER_FIRST>
struct alignas(16) Factor {
  static constexpr int ROWS = INNER_FIRST ? DEPTH : COUNT, COLUMNS = COUNT * DEPTH / ROWS;
  static constexpr int STRIDE = COLUMNS + (INNER_FIRST ? 4 : 8);  // against bank conflicts
  float data[ROWS * STRIDE];

  // What lies outside the matrix, whose other size is `count`, becomes zero.
  DEVICE void start_loading(const float* matrix, int first, int count, int inner, int k) {
    int top = INNER_FIRST ? inner : first, left = INNER_FIRST ? first : inner;
    int rows = INNER_FIRST ? k : count, columns = INNER_FIRST ? count : k;
    int own_row = threadIdx.x / (COLUMNS / 4), c = threadIdx.x % (COLUMNS / 4) * 4;
#pragma unroll
    for (int down = 0; down < ROWS; down += 4 * THREADS / COLUMNS) {
      int r = own_row + down;
      bool inside = top + r < rows && left + c < columns;
      const float* from = matrix + (inside ? (top + r) * columns + left + c : 0);
      copy_async(data + r * STRIDE + c, from, inside);
    }
  }

  // The Tile of rows or columns i, and of inner indices `step`.
  DEVICE Operand read(int i, int step) const {
    int corner = INNER_FIRST ? step * STRIDE + i : i * STRIDE + step;
    return read_shared<INNER_FIRST>(data + TILE * corner, STRIDE);
  }
};

struct Stage {
  Factor<HEIGHT, TRANSPOSE_A> a;
  Factor<WIDTH, !TRANSPOSE_B> b;
};

union Shared {
  Stage stages[STAGES];
  float parts[PARTS][HEIGHT][WIDTH + 8];
};

extern "C" __global__ void __launch_bounds__(THREADS, 2) small_matmul(
    const float* a, const float* b, const float* add, float* out, int m, int n, int k) {
  Shared& shared = dynamic_shared<Shared>();
  int across = (n + WIDTH - 1) / WIDTH, down = (m + HEIGHT - 1) / HEIGHT;
  int left = blockIdx.x % across * WIDTH, top = blockIdx.x / across % down * HEIGHT;
  int matrix = blockIdx.x / across / down;
  int part = warp_index() / PLACES, place = warp_index() % PLACES;
  int first_row = place / ACROSS * SIDE, first_column = place % ACROSS * SIDE;
  auto start_loading = [&](int index) {
    Stage& stage = shared.stages[index % STAGES];
    if (index * DEPTH < k) {
      stage.a.start_loading(a + matrix * m * k, top, m, index * DEPTH, k);
      stage.b.start_loading(b + matrix * k * n, left, n, index * DEPTH, k);
    }
  };

  Tile sums[SIDE * SIDE] = {};
#pragma unroll
  for (int index = 0; index < STAGES - 1; ++index) {
    if (index > 0) commit_copies_and_wait<STAGES>();
    start_loading(index);
  }
  for (int index = 0; index * DEPTH < k; ++index) {
    commit_copies_and_wait<STAGES - 2>();
    __syncthreads();  // this stage has arrived, and the one before it has been read
    start_loading(index + STAGES - 1);
    const Stage& stage = shared.stages[index % STAGES];
    Tile fresh[SIDE * SIDE] = {};  // since tensor cores round a long sum towards zero
#pragma unroll
    for (int first = 0; first < DEPTH / TILE; first += PARTS) {
#pragma unroll
      for (int i = 0; i < SIDE * SIDE; ++i) {
        Operand right = stage.b.read(first_column + i % SIDE, first + part);
        mma(fresh[i], stage.a.read(first_row + i / SIDE, first + part), right.t());
      }
    }
#pragma unroll
    for (int i = 0; i < SIDE * SIDE; ++i) sums[i] += fresh[i];
  }

  __syncthreads();
#pragma unroll
  for (int i = 0; i < SIDE * SIDE; ++i) {
    auto& row = shared.parts[part][TILE * (first_row + i / SIDE)];
    write_tile(row + TILE * (first_column + i % SIDE), WIDTH + 8, sums[i]);
  }
  __syncthreads();
  int c = threadIdx.x % (WIDTH / 4) * 4;
  for (int r = threadIdx.x / (WIDTH / 4); r < HEIGHT; r += 4 * THREADS / WIDTH) {
    if (top + r >= m || left + c >= n) return;
    int at = (matrix * m + top + r) * n + left + c;
    Values<4> total{};
#pragma unroll
    for (auto& own : shared.parts) total += load<4>(own[r] + c);
    store(out + at, add ? total + load<4>(add + at) : total);
  }
}
