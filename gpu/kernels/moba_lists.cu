// For each block of keys, the list of the queries that selected it: a stable counting sort.
//
//   selected (B,T,H,top_k): numbers of whole blocks within the document, or -1; positions (B,T)
//   queries, firsts (B,H,T top_k): a head's lists, one after another and each in the order of time.
//     An entry is a query's token and the first token of the block. The rest is left unwritten.
//   starts (B,H,slots + 1): where each list starts, and where the last ends. Slots are moba.cu's.
//   places (B,H,T,top_k): the entry that each choice became, or -1
//   counts (B,H,pieces,slots): scratch
//
// A head's T top_k choices are cut into pieces of `piece`, and a warp takes each.
#include "ptx.cuh"

struct Choice {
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
    return counts + i64(blockIdx.x) * slots + slot;
  }

  // The head's choice i. Its `first` is negative if it is no block, or lies past the piece.
  DEVICE Choice choice(const int* selected, const int* positions, int i) const {
    if (i >= end) return {};
    int query = i / top_k, block = selected[((row * T + query) * H + head) * top_k + i % top_k];
    int document = query - positions[row * T + query];
    return {query, block < 0 ? -1 : document + block * chunk};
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

constexpr int SCAN_THREADS = 256, AHEAD = 16;

// Replaces each count by the sum of those of the slot's earlier pieces, and writes `starts`.
// Grid: B H. Block: SCAN_THREADS, each of which takes a run of slots.
extern "C" __global__ void moba_starts(int* counts, int* starts, int slots, int pieces) {
  __shared__ int totals[SCAN_THREADS];
  int run = (slots - 1) / SCAN_THREADS + 1;
  int begin = min(int(threadIdx.x) * run, slots), end = min(begin + run, slots);
  counts += i64(blockIdx.x) * pieces * slots, starts += i64(blockIdx.x) * (slots + 1);
  int total = 0, before = 0;
  for (int slot = begin; slot < end; ++slot) {
    starts[slot] = total;
    for (int piece = 0, earlier = total; piece < pieces; piece += AHEAD) {
      int* first = counts + i64(piece) * slots + slot;
      int loaded[AHEAD];  // all before the first store, so that the loads overlap
#pragma unroll
      for (int i = 0; i < AHEAD; ++i) loaded[i] = piece + i < pieces ? first[i64(i) * slots] : 0;
#pragma unroll
      for (int i = 0; i < AHEAD; total += loaded[i++])
        if (piece + i < pieces) first[i64(i) * slots] = total - earlier;
    }
  }
  totals[threadIdx.x] = total;
  __syncthreads();
  for (int thread = 0; thread < threadIdx.x; ++thread) before += totals[thread];
  for (int slot = begin; slot < end; ++slot) starts[slot] += before;
  if (threadIdx.x == SCAN_THREADS - 1) starts[slots] = before + total;
}

// Writes `queries` and `places`, and uses up `counts`. Grid: B H pieces. Block: 32 threads.
// No other warp touches this one's counts, so the order of the additions is fixed.
extern "C" __global__ void moba_place(
    const int* selected, const int* positions, const int* starts, int* counts, int* queries,
    int* places, int piece, int T, int H, int chunk, int top_k) {
  Piece own(piece, T, H, chunk, top_k);
  queries += own.row_and_head * T * top_k, places += own.row_and_head * T * top_k;
  starts += own.row_and_head * (own.slots + 1);
  Choice upcoming = own.choice(selected, positions, own.begin + lane_index());
  for (int i = own.begin + lane_index(); i - lane_index() < own.end; i += 32) {
    auto [query, first] = upcoming;
    upcoming = own.choice(selected, positions, i + 32);
    // The lanes that chose one block take neighbouring entries, which the lowest reserves.
    u32 alike = __match_any_sync(ALL_LANES, first);
    int rank = __popc(alike & ((1u << lane_index()) - 1)), place = -1;
    if (first >= 0 && rank == 0) place = atomicAdd(own.count(counts, first / chunk), __popc(alike));
    place = __shfl_sync(ALL_LANES, place, __ffs(alike) - 1);
    if (first >= 0) place += starts[first / chunk] + rank, queries[place] = query;
    if (i < own.end) places[i] = place;
  }
}

// Writes `firsts`, whose stores coalesce here but would not in `moba_place`.
// Grid: B H slots. Block: any.
extern "C" __global__ void moba_firsts(
    const int* positions, const int* starts, int* firsts, int T, int H, int chunk, int top_k) {
  int slots = T / chunk, slot = blockIdx.x % slots;
  i64 row_and_head = blockIdx.x / slots;
  starts += row_and_head * (slots + 1) + slot, firsts += row_and_head * T * top_k;
  int covered = slot * chunk + chunk - 1;  // by any whole block that starts in this slot
  int first = covered - positions[row_and_head / H * T + covered] % chunk;
  for (int i = starts[0] + threadIdx.x, end = starts[1]; i < end; i += blockDim.x)
    firsts[i] = first;
}
