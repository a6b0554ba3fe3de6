// MoBA's selection, at float32 accuracy: each query's TOP_K best earlier blocks of its document.
//
//   qkv (B,T,3,H,N); positions (B,T); means (B,H,ceil(slots / 16),TERMS N / RUN,16,RUN)
//   selected (B,T,H,TOP_K): block numbers, best first, padded with -1. Ties go to the earlier.
//
// Full blocks never overlap, so the one that starts at token s can use index ("slot") s / chunk.
// A row has T / chunk `slots`.
#include "softmax.cuh"
#include "tile.cuh"

// A block's mean key is stored as a sum of TERMS `real`s. Three bfloat16s hold a float32.
constexpr int TERMS = FAST ? 3 : 1;

// Four lanes load RUN channels of a vector. In `means` the next slot's follow, so loads coalesce.
constexpr int RUN = 32, RUNS_APART = TILE * RUN;

// The offset of a head's means, and from there that of a slot's.
DEVICE i64 head_offset(i64 row_and_head, int slots) {
  return row_and_head * ((slots + TILE - 1) / TILE) * (TILE * TERMS * N);
}
DEVICE i64 slot_offset(u32 slot) {
  return i64(slot / TILE) * (TILE * TERMS * N) + slot % TILE * RUN;
}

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
  means += head_offset(blockIdx.x / slots, slots) + slot_offset(blockIdx.x % slots);
  for (int term = 0; term < TERMS; ++term) {
    put(means + (term * N + threadIdx.x) / RUN * RUNS_APART + threadIdx.x % RUN, rest);
    rest -= Pair<real>::of(rest, 0).x();
  }
}

// 16 vectors as an mma operand. vector(r) is the address of this lane's row r, whose runs are
// `stride` apart. A lane loads consecutive channels, which permutes them alike in both operands.
struct VectorTile {
  Operand tiles[HEAD_TILES];

  template <typename F>
  DEVICE VectorTile(int stride, F vector) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const real* own = vector(r) + lane_index() % 4 * 8;
#pragma unroll
      for (int run = 0; run < N / RUN; ++run) {
        Packed<real, 8> x = fetch<8>(own + stride * run);
#pragma unroll
        for (int i = 0; i < 4; ++i) tiles[2 * run + i / 2].quarters[i % 2 * 2 + r] = x.pairs[i];
      }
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
  means += head_offset(blockIdx.x / tiles, slots);
  auto query = [&](int i) { return min(top + i, T - 1); };
  VectorTile q(RUN, [&](int r) { return qkv + ((row + query(row_of(2 * r))) * 3 * H + head) * N; });

  // A query chooses among the slots from its document's first up to its own block's.
  auto first_slot = [&](int t) { return (t - positions[row + t]) / chunk; };
  auto earlier_blocks = [&](int t) { return positions[row + t] / chunk; };
  int first[2], count[2], end = first_slot(query(TILE - 1)) + earlier_blocks(query(TILE - 1));
  for (int r = 0; r < 2; ++r)
    first[r] = first_slot(query(row_of(2 * r))), count[r] = earlier_blocks(query(row_of(2 * r)));

  Ranking rankings[2];
  for (int left = first_slot(query(0)); left < end; left += TILE) {
    Tile scores{};
#pragma unroll
    for (int term = TERMS - 1; term >= 0; --term) {
      VectorTile mean(RUNS_APART, [&](int r) {
        return means + slot_offset(min(left + row_of(2 * r), end - 1)) + term * N * TILE;
      });
#pragma unroll
      for (int c = 0; c < HEAD_TILES; ++c) mma(scores, q.tiles[c], mean.tiles[c].t());
    }
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      int r = e / 2 % 2, block = left + column_of(e) - first[r];
      float score = fmaxf(scores[e], LOWEST);  // even a NaN beats an empty place
      rankings[r].offer(u32(block) < u32(count[r]) ? score : -infinity(), block);
    }
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    int t = top + row_of(2 * r);
#pragma unroll 1
    for (int i = lane_index() % 4; i - lane_index() % 4 < TOP_K; i += 4) {
      int block = -1;  // the query's four lanes store a choice each, in one access
#pragma unroll
      for (int lane = 0; lane < min(4, TOP_K); ++lane)
        if (int best = rankings[r].take_best(); lane == i % 4) block = best;
      if (t < T && i < TOP_K) selected[((row + t) * H + head) * TOP_K + i] = block;
    }
  }
}
