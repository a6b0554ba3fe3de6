// For each block of keys, the list of the queries that selected it: a stable counting sort.
//
//   selected (B,T,H,top_k): numbers of whole blocks within the document, or -1; positions (B,T)
//   queries, firsts (B,H,T top_k): a head's lists, one after another and each in the order of time.
//     An entry is a query's token and the first token of the block. The rest is left unwritten.
//   starts (B,H,slots + 1): where each list starts, and where the last ends. Slots are moba.cu's.
//   places (B,T,H,top_k): the entry that each choice became, or -1
//   counts (B,H,slots,pieces): scratch
//
// A head's T top_k choices are cut into pieces of `piece`, and a warp takes each.
#include "ptx.cuh"

struct Choice {
  i64 index;  // in `selected`
  int query, first = -1;
};

// The piece of this block, which is one warp.
struct Piece {
  i64 row, row_and_head;
  int head, pieces, slots, begin, end, T, H, chunk, top_k;

  DEVICE Piece(int piece, int T, int H, int chunk, int top_k)
      : slots(T / chunk), T(T), H(H), chunk(chunk), top_k(top_k) {
    pieces = (T * top_k - 1) / piece + 1;
    row_and_head = blockIdx.x / pieces;
    row = row_and_head / H, head = row_and_head % H;
    begin = blockIdx.x % pieces * piece, end = begin + min(piece, T * top_k - begin);
  }

  DEVICE int* count(int* counts, int slot) const {
    return counts + (row_and_head * slots + slot) * pieces + blockIdx.x % pieces;
  }

  // The head's choice i. Its `first` is negative if it is no block, or lies past the piece.
  DEVICE Choice choice(const int* selected, const int* positions, int i) const {
    int query = i / top_k;
    Choice result{((row * T + query) * H + head) * top_k + i % top_k, query};
    if (i < end && selected[result.index] >= 0)
      result.first = query - positions[row * T + query] + selected[result.index] * chunk;
    return result;
  }
};

// Counts each piece's choices of each slot. Grid: B H pieces. Block: 32 threads.
extern "C" __global__ void moba_count(
    const int* selected, const int* positions, int* counts,
    int piece, int T, int H, int chunk, int top_k) {
  Piece own(piece, T, H, chunk, top_k);
  for (int slot = lane_index(); slot < own.slots; slot += 32) *own.count(counts, slot) = 0;
  __syncwarp();
#pragma unroll 4
  for (int i = own.begin + lane_index(); i < own.end; i += 32) {
    int first = own.choice(selected, positions, i).first;
    if (first >= 0) atomicAdd(own.count(counts, first / chunk), 1);
  }
}

constexpr int SCAN_THREADS = 256;

// Replaces each count by the sum of the head's earlier ones. Grid: B H. Block: SCAN_THREADS.
extern "C" __global__ void moba_starts(int* counts, int* starts, int slots, int pieces) {
  __shared__ int totals[SCAN_THREADS];
  int size = slots * pieces, run = (size - 1) / SCAN_THREADS + 1;
  int begin = min(int(threadIdx.x) * run, size), end = min(begin + run, size);
  counts += i64(blockIdx.x) * size, starts += i64(blockIdx.x) * (slots + 1);
  int total = 0, before = 0;
  for (int i = begin; i < end; ++i) total += counts[i];
  totals[threadIdx.x] = total;
  __syncthreads();
  for (int thread = 0; thread < threadIdx.x; ++thread) before += totals[thread];
  for (int i = begin; i < end; ++i) {
    if (i % pieces == 0) starts[i / pieces] = before;
    int count = counts[i];
    counts[i] = before, before += count;
  }
  if (threadIdx.x == SCAN_THREADS - 1) starts[slots] = before;
}

// Writes the entries, and uses up `counts`. Grid: B H pieces. Block: 32 threads.
// No other warp touches this one's counts, so the order of the additions is fixed.
extern "C" __global__ void moba_place(
    const int* selected, const int* positions, int* counts, int* queries, int* firsts, int* places,
    int piece, int T, int H, int chunk, int top_k) {
  Piece own(piece, T, H, chunk, top_k);
  queries += own.row_and_head * T * top_k, firsts += own.row_and_head * T * top_k;
  for (int i = own.begin + lane_index(); i - lane_index() < own.end; i += 32) {
    auto [index, query, first] = own.choice(selected, positions, i);
    // The lanes that chose one block take neighbouring entries, which the lowest reserves.
    u32 alike = __match_any_sync(ALL_LANES, first);
    int rank = __popc(alike & ((1u << lane_index()) - 1)), place = -1;
    if (first >= 0 && rank == 0) place = atomicAdd(own.count(counts, first / chunk), __popc(alike));
    place = __shfl_sync(ALL_LANES, place, __ffs(alike) - 1);
    if (first >= 0) place += rank, queries[place] = query, firsts[place] = first;
    if (i < own.end) places[index] = place;
  }
}
