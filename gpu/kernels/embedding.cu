// Token embedding. ids (rows); table, dtable (V, C); y, dy (rows, C). C is a multiple of 4.
//
// The backward is deterministic, without atomics, in three launches. The first sorts the rows by
// token, the second sums frequent tokens' rows in pieces, and the third finishes each sum.
//
//   order (rows): the rows' numbers, each token's together and ascending
//   spans (V, 2): where each token's rows begin and end in `order`
//   pieces (rows / PIECE, C): the sum of each PIECE rows of `order`, if they have the same token
#include "values.cuh"

constexpr int SORTERS = 512, WARPS = SORTERS / 32;
constexpr int PIECE = 32;
constexpr int BATCH = 8;  // loads in flight per thread

// One block per row, any block size.
extern "C" __global__ void embedding_forward(const int* ids, const real* table, real* y, int C) {
  wait_for_earlier_kernels();
  i64 row = blockIdx.x, id = ids[row];
  for (int c = 4 * threadIdx.x; c < C; c += 4 * blockDim.x)
    store(y + row * C + c, load<4>(table + id * C + c));
}

// A counting sort. Grid: 2^bits blocks, at least V / SORTERS. Block: SORTERS threads.
//
// A block owns the tokens whose low bits are its index, which spreads the frequent ones, and each
// thread one of those. Every block reads all the ids, and each of its warps a stretch of them.
extern "C" __global__ void __launch_bounds__(SORTERS) embedding_sort(
    const int* ids, int* order, int* spans, int rows, int V, int bits) {
  __shared__ int counters[WARPS][SORTERS], totals[SORTERS], preceding[WARPS];
  int* counter = counters[warp_index()];
  int stretch = 32 * ((rows - 1) / SORTERS + 1);
  int begin = warp_index() * stretch, end = min(begin + stretch, rows);

  // Each of the stretch's rows that this block owns advances its token's counter, and if `placing`
  // takes that place in `order`. Returns how many rows belong to earlier blocks.
  auto count_off = [&](bool placing) {
    int others = 0;
    for (int first = begin; first < end; first += 32 * BATCH) {
      int batch[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) batch[i] = ids[min(first + 32 * i + lane_index(), end - 1)];
      u32 owned[BATCH] = {}, alike[BATCH] = {};  // the lanes with an owned token, and with this one
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (first + 32 * i >= end) break;
        u32 owner = first + 32 * i + lane_index() < end ? batch[i] & (gridDim.x - 1) : gridDim.x;
        others += __popc(__ballot_sync(ALL_LANES, owner < blockIdx.x));
        owned[i] = __ballot_sync(ALL_LANES, owner == blockIdx.x);
        if (owned[i]) alike[i] = __match_any_sync(ALL_LANES, owner == blockIdx.x ? batch[i] : -1);
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (!owned[i]) continue;
        int slot = batch[i] >> bits, rank = __popc(alike[i] & ((1u << lane_index()) - 1));
        int n = counter[slot] + rank;
        __syncwarp();  // every lane has read its counter
        if (owned[i] >> lane_index() & 1) {
          if (placing) order[n] = first + 32 * i + lane_index();
          if (rank == 0) counter[slot] = n + __popc(alike[i]);
        }
        __syncwarp();  // the counters are up to date
      }
    }
    return others;
  };

  for (int warp = 0; warp < WARPS; ++warp) counters[warp][threadIdx.x] = 0;
  __syncthreads();  // the counters are zero
  int others = count_off(false);
  if (lane_index() == 0) preceding[warp_index()] = others;
  __syncthreads();  // all rows are counted

  int total = 0, place = 0;
  for (int warp = 0; warp < WARPS; ++warp)
    total += counters[warp][threadIdx.x], place += preceding[warp];
  totals[threadIdx.x] = total;
  __syncthreads();  // every token has its total

  int token = threadIdx.x << bits | blockIdx.x;
  if (token < V) {
    for (int slot = 0; slot < threadIdx.x; ++slot) place += totals[slot];
    spans[2 * token] = place, spans[2 * token + 1] = place + total;
    for (int warp = 0; warp < WARPS; ++warp) {
      int count = counters[warp][threadIdx.x];
      counters[warp][threadIdx.x] = place;
      place += count;
    }
  }
  __syncthreads();  // the counters have become places in `order`
  count_off(true);
}

// The sum of the 4 elements at each of address(begin), ..., address(end - 1).
template <typename F>
DEVICE Values<4> sum_over(int begin, int end, F address) {
  Values<4> total{};
  for (int first = begin; first < end; first += BATCH) {
    decltype(fetch<4>(address(0))) batch[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) batch[i] = fetch<4>(address(min(first + i, end - 1)));
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (first + i < end) total += unpack(batch[i]);
  }
  return total;
}

// One block per piece, any block size.
extern "C" __global__ void embedding_pieces(
    const real* dy, const int* ids, const int* order, float* pieces, int C) {
  const int* members = order + blockIdx.x * PIECE;
  if (ids[members[0]] != ids[members[PIECE - 1]]) return;
  for (int c = 4 * threadIdx.x; c < C; c += 4 * blockDim.x) {
    auto row = [&](int i) { return dy + i64(members[i]) * C + c; };
    store(pieces + i64(blockIdx.x) * C + c, sum_over(0, PIECE, row));
  }
}

// Writes all of dtable, or if `accumulate` adds to it. Grid: V blocks of any size.
extern "C" __global__ void embedding_backward(
    const real* dy, const int* order, const int* spans, const float* pieces, float* dtable,
    int C, int accumulate) {
  int begin = spans[2 * blockIdx.x], end = spans[2 * blockIdx.x + 1];
  if (accumulate && begin == end) return;
  // The span is some single rows, then whole pieces from `head` to `tail`, then more single rows.
  int head = min((begin + PIECE - 1) & -PIECE, end), tail = head + ((end - head) & -PIECE);
  for (int c = 4 * threadIdx.x; c < C; c += 4 * blockDim.x) {
    auto row = [&](int i) { return dy + i64(order[i]) * C + c; };
    auto piece = [&](int i) { return pieces + i64(i) * C + c; };
    Values<4> total = sum_over(begin, head, row);
    total += sum_over(head / PIECE, tail / PIECE, piece);
    total += sum_over(tail, end, row);
    float* out = dtable + i64(blockIdx.x) * C + c;
    store(out, accumulate ? load<4>(out) + total : total);
  }
}
