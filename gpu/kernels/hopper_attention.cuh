// The tile scheduler and the softmax of attention on Hopper, and hopper_attention.cu's memory.
#pragma once
#include "documents.cuh"
#include "softmax.cuh"
#include "warpgroup.cuh"

// A persistent tile scheduler. A job is `height` tokens of one head. To balance the causal mask's
// load, a block takes a late job, then an early one. Neighbouring blocks share a head, and so L2
// lines. Under a window such pairs differ in their load, so every other round reverses them.
struct Jobs {
  const int* positions;
  int B, T, heads, H, group, window, height;
  u32 taken = 0;
  int row, head, first;  // with keys as rows, `head` is the first query head of their group

  DEVICE Jobs(int B, int T, int heads, int H, int group, int window, const int* positions,
              int height = ROWS)
      : positions(positions), B(B), T(T), heads(heads), H(H), group(group), window(window),
        height(height) {}

  DEVICE u32 per_head() const { return (T + height - 1) / height; }

  DEVICE bool next() {
    u32 pairs = (per_head() + 1) / 2, number = blockIdx.x + taken / 2 * gridDim.x;
    u32 pair = number % pairs, round = (number - pair) / gridDim.x;
    u32 early = round % 2 ? pairs - 1 - pair : pair, late = per_head() - 1 - early;
    first = height * (taken % 2 ? early : late);
    row = number / pairs / heads, head = number / pairs % heads * (H / heads);
    taken += early == late ? 2 : 1;
    return row < B;
  }

  // The head's first columns in a row of qkv.
  DEVICE int q_column() const { return head * N; }
  DEVICE int k_column() const { return (H + head / group) * N; }
  DEVICE int v_column() const { return k_column() + H / group * N; }
  DEVICE int width() const { return (H + 2 * H / group) * N; }

  // A consumer lane's row r: its index in the sequence, and in the batch, where it is clamped to T.
  DEVICE int own(int r) const { return first + warp_row() % height + row_of(2 * r); }
  DEVICE i64 token(int r) const { return i64(row) * T + min(own(r), T - 1); }

  // The offset of a query's lse in `stats`. Its delta is BOX further on.
  DEVICE i64 stats_at(int head, int query) const {
    int padded = (T + ROWS - 1) / ROWS * ROWS;
    return 2 * ((i64(row) * H + head) * padded + query) - query % BOX;
  }

  DEVICE void write_stats(float* stats, PerRow lse, PerRow delta) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float* to = stats + stats_at(head, own(r));
      if (column_of(0) == 0) to[0] = lse[r], to[BOX] = delta[r];
    }
  }

  DEVICE Span keys_of(int r) const {
    return own_keys(min(own(r), T - 1), positions[token(r)], window);
  }
  DEVICE Span queries_of(int r) const { return queries_from(min(own(r), T - 1)); }

  // Over all the job's rows: the first key that they see, and the end of the queries that see them.
  DEVICE int first_key() const {
    return own_keys(first, positions[i64(row) * T + first], window).begin;
  }
  DEVICE int queries_end() const { return queries_from(min(first + height, T) - 1).end; }

 private:
  DEVICE Span queries_from(int key) const {
    return own_queries(positions + i64(row) * T, key, T, T, window);
  }
};

// Sets x to `otherwise` outside each row's span of columns. x starts at column `left`.
template <int n>
DEVICE void mask(Values<n>& x, int left, const Span (&spans)[2], float otherwise) {
  if (__all_sync(ALL_LANES, spans[1].begin <= left && left + 2 * n <= spans[0].end)) return;
  left += column_of(0);
#pragma unroll
  for (int e = 0; e < n; ++e) {
    int column = e % 2 + 8 * (e / 4);
    Span span = spans[e / 2 % 2];
    if (column < span.begin - left || column >= span.end - left) x[e] = otherwise;
  }
}

// Broadcasts from[0..BOX - 1] to every row.
DEVICE RegTile<BOX> along_own_columns(const float* from) {
  return RegTile<BOX>::each([&](int e) { return load<2>(from + column_of(0) + e / 4 * 8)[e % 2]; });
}

// The online softmax of a lane's two queries, which see these `keys`, as in attention.cu.
struct OnlineSoftmax {
  Span keys[2];
  PerRow total{}, largest{LOWEST, LOWEST};

  // Turns the scores from `key` on into weights, and returns the factor for the sums so far.
  template <int n>
  DEVICE PerRow weigh(Values<n>& scores, int key) {
    mask(scores, key, keys, -infinity());
    PerRow before = largest;
    largest = across_row<Max>(fold_rows<Max>(largest, scores));
    PerRow rescale = weight(before, largest);
    scores = weight(scores, along_rows<Values<n>>(largest));
    total = fold_rows<Sum>(total * rescale, scores);
    return rescale;
  }

  // Stores the log-sum-exps, and returns the factor that normalises the sums.
  DEVICE PerRow finish(float* lse, const Jobs& job) {
    total = across_row<Sum>(total);
    PerRow shift = log_sum_exp(largest, total);
#pragma unroll
    for (int r = 0; r < 2; ++r)
      if (job.own(r) < job.T && column_of(0) == 0) lse[job.token(r) * job.H + job.head] = shift[r];
    return map(total, [](float e) { return __fdividef(1, e); });
  }
};

constexpr int KEYS_STAGES = 4;  // of the pipeline in the dk/dv kernel

// A head is loaded in whole boxes. Channels past N enter no score, and their sums are not stored.
constexpr int PADDED = (N + BOX - 1) / BOX * BOX;
using HeadTile = SharedTile<ROWS, PADDED>;

// Only the dk/dv kernel uses `stats`, an entry for each stage, and `own`, its k and v's barriers.
template <int STAGES>
struct Shared {
  HeadTile stages[STAGES], results;
  float stats[KEYS_STAGES][2][BOX];
  Pipeline<STAGES> pipeline;
  Pipeline<1> own;

  DEVICE void init() { pipeline.init(), own.init(); }

  // Loads item n: BOX tokens of one head in the upper half, and the same of another in the lower.
  DEVICE Barrier& fill_halves(u32 n, const Jobs& job, int token, const TensorMap& upper, int column,
                              const TensorMap& lower, int lower_column, int more_bytes = 0) {
    Barrier& barrier = pipeline.acquire(n, sizeof(HeadTile) + more_bytes);
    stages[n % STAGES].fill(0, upper, job.row, token, column, barrier);
    stages[n % STAGES].fill(BOX, lower, job.row, token, lower_column, barrier);
    return barrier;
  }

  // Loads item n: ROWS tokens of one head.
  DEVICE void fill(u32 n, const TensorMap& map, const Jobs& job, int token, int column) {
    Barrier& barrier = pipeline.acquire(n, sizeof(HeadTile));
    for (int top = 0; top < ROWS; top += BOX)
      stages[n % STAGES].fill(top, map, job.row, token + top, column, barrier);
  }

  DEVICE HeadTile& wait_full(u32 n) { return stages[pipeline.wait_full(n)]; }
  DEVICE void skip(u32 n) { wait_full(n), pipeline.release(n); }

  DEVICE Operands<N> read(u32 n) {
    Operands<N> own = wait_full(n);
    fence_async_proxy();
    pipeline.release(n);
    return own;
  }

  // Stores a warp's rows to (B,T,width) from `column` on, through shared memory for 16-byte stores.
  DEVICE void write(const RegTile<PADDED>& x, real* to, int width, const Jobs& job, int column) {
#pragma unroll
    for (int t = 0; t < HEAD_TILES; ++t) results.write(t, rounded(tile_of(x, t)));
    __syncwarp();
    constexpr int LANES = PADDED / RUN;
    int row = warp_row() + lane_index() / LANES, channel = lane_index() % LANES * RUN;
    to += (i64(job.row) * job.T + job.first + row) * width + column + channel;
#pragma unroll
    for (int down = 0; down < TILE; down += 32 / LANES)
      if (job.first + row + down < job.T && channel < N)
        put(to + i64(down) * width, fetch<RUN>(results.at(row + down, channel)));
    __syncwarp();
  }
};
