// MoBA's selection, at float32 accuracy: each query's TOP_K best earlier blocks of its document.
//
//   qkv (B,T,3,H,N); positions (B,T); means (B,H,slots,TERMS,N) with slots = T / chunk
//   selected (B,T,H,TOP_K): block numbers, best first, padded with -1. Ties go to the earlier.
//
// Full blocks never overlap, so the one that starts at token s can use index ("slot") s / chunk.
#include "softmax.cuh"
#include "tile.cuh"

// A block's mean key is stored as a sum of TERMS `real`s. Three bfloat16s hold a float32.
constexpr int TERMS = FAST ? 3 : 1;

// Grid: B H slots. Block: N threads. A slot without a whole block gets a value that is never used.
extern "C" __global__ void moba_means(
    const real* qkv, const int* positions, real* means, int T, int H, int chunk) {
  int slots = T / chunk, head = blockIdx.x / slots % H;
  i64 row = i64(blockIdx.x / slots / H) * T;
  int covered = blockIdx.x % slots * chunk + chunk - 1;  // by any block that starts in this slot
  int begin = covered - positions[row + covered] % chunk, end = min(T, begin + chunk);
  const real* keys = qkv + ((row * 3 + 1) * H + head) * N + threadIdx.x;
  float total = 0;
#pragma unroll 16
  for (i64 t = begin; t < end; ++t) total += get(keys + t * 3 * H * N);
  float rest = total / chunk;
  for (int term = 0; term < TERMS; ++term) {
    put(means + (i64(blockIdx.x) * TERMS + term) * N + threadIdx.x, rest);
    rest -= Pair<real>::of(rest, 0).x();
  }
}

// 16 vectors as an mma operand. vector(r) is the address of this lane's row r. A lane loads
// consecutive channels, which permutes them, but in the same way for both operands.
struct VectorTile {
  Operand tiles[HEAD_TILES];

  template <typename F>
  DEVICE VectorTile(F vector) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      auto own = reinterpret_cast<const Packed<real, N / 4>*>(vector(r))[lane_index() % 4];
#pragma unroll
      for (int i = 0; i < N / 8; ++i) tiles[i / 2].quarters[i % 2 * 2 + r] = own.pairs[i];
    }
  }
};

// The best blocks so far among those that one lane has scored for one query, best first.
struct Ranking {
  float scores[TOP_K];
  int blocks[TOP_K];

  DEVICE Ranking() {
    for (int i = 0; i < TOP_K; ++i) scores[i] = -infinity(), blocks[i] = -1;
  }

  // One step of an insertion sort: whatever the new block beats moves down a place.
  DEVICE void offer(float score, int block) {
#pragma unroll
    for (int i = TOP_K - 1; i >= 0; --i) {
      if (!(score > scores[i])) continue;
      if (i + 1 < TOP_K) scores[i + 1] = scores[i], blocks[i + 1] = blocks[i];
      scores[i] = score, blocks[i] = block;
    }
  }

  // Removes the best block of the four lanes that share the query, and gives it to all of them.
  DEVICE int take_best() {
    float score = scores[0];
    int block = blocks[0];
    for (int distance = 1; distance < 4; distance *= 2) {
      float their_score = __shfl_sync(ALL_LANES, score, lane_index() ^ distance);
      int theirs = __shfl_sync(ALL_LANES, block, lane_index() ^ distance);
      if (their_score > score || (their_score == score && theirs < block))
        score = their_score, block = theirs;
    }
    if (block == blocks[0]) {
      for (int i = 0; i + 1 < TOP_K; ++i) scores[i] = scores[i + 1], blocks[i] = blocks[i + 1];
      scores[TOP_K - 1] = -infinity(), blocks[TOP_K - 1] = -1;
    }
    return block;
  }
};

// Grid: B H ceil(T / 64). Block: 128 threads, a warp for every 16 queries.
extern "C" __global__ void moba_select(
    const real* qkv, const int* positions, const real* means, int* selected,
    int T, int H, int chunk) {
  int tiles = (T + 63) / 64, slots = T / chunk, head = blockIdx.x / tiles % H;
  int top = blockIdx.x % tiles * 64 + TILE * warp_index();
  i64 row = i64(blockIdx.x / tiles / H) * T;
  means += i64(blockIdx.x / tiles) * slots * TERMS * N;
  auto query = [&](int i) { return min(top + i, T - 1); };
  VectorTile q([&](int r) { return qkv + ((row + query(row_of(2 * r))) * 3 * H + head) * N; });

  // A query chooses among the slots from its document's first up to its own block's.
  auto first_slot = [&](int t) { return (t - positions[row + t]) / chunk; };
  auto own_slot = [&](int t) { return first_slot(t) + positions[row + t] / chunk; };
  int first[2], own[2], end = own_slot(query(TILE - 1));
  for (int r = 0; r < 2; ++r)
    first[r] = first_slot(query(row_of(2 * r))), own[r] = own_slot(query(row_of(2 * r)));

  Ranking rankings[2];
  for (int left = first_slot(query(0)); left < end; left += TILE) {
    Tile scores{};
#pragma unroll
    for (int term = TERMS - 1; term >= 0; --term) {
      VectorTile mean([&](int r) {
        return means + (i64(min(left + row_of(2 * r), end - 1)) * TERMS + term) * N;
      });
#pragma unroll
      for (int c = 0; c < HEAD_TILES; ++c) mma(scores, q.tiles[c], mean.tiles[c].t());
    }
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      int r = e / 2 % 2, slot = left + column_of(e);
      float score = fmaxf(scores[e], LOWEST);  // even a NaN beats an empty place
      rankings[r].offer(first[r] <= slot && slot < own[r] ? score : -infinity(), slot - first[r]);
    }
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    int t = top + row_of(2 * r);
#pragma unroll 1
    for (int i = 0; i < TOP_K; ++i) {
      int block = rankings[r].take_best();
      if (t < T && column_of(0) == 0) selected[((row + t) * H + head) * TOP_K + i] = block;
    }
  }
}
