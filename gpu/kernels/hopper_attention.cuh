// The tile scheduler, the softmax and the shared memory of attention on Hopper.
#pragma once
#include "documents.cuh"
#include "softmax.cuh"
#include "warpgroup.cuh"

// The offset of a query's lse in `stats`. Its delta is BOX further on.
DEVICE i64 stats_offset(int row, int head, int query, int T, int H) {
  int padded = (T + ROWS - 1) / ROWS * ROWS;
  return 2 * ((i64(row) * H + head) * padded + query) - query % BOX;
}

// A persistent tile scheduler. A job is `height` tokens of one head. To balance the causal mask's
// load, a block takes a late job, then an early one. Neighbouring blocks share a head, and so L2
// lines. Under a window such pairs differ in their load, so every other round reverses them.
struct Jobs {
  const int* positions;
  int B, T, heads, H, group, window, height;
  int chunk = T;  // a query sees only its own block of so many tokens
  u32 taken = 0;
  int row, head, first;  // with keys as rows, `head` is the first query head of their group

  DEVICE Jobs(int B, int T, int heads, int H, int group, int window, const int* positions,
              int height = ROWS)
      : positions(positions), B(B), T(T), heads(heads), H(H), group(group), window(window),
        height(height) {}

  DEVICE u32 per_head() const { return (T + height - 1) / height; }

  DEVICE bool next() {
    u32 pairs = (per_head() + 1) / 2, number = blockIdx.x + taken / 2 * gridDim.x;
    if (chunk < T) {  // few jobs share keys, so neighbours take the heads that share L2 lines
      u32 within = number % (pairs * heads);
      number += within % heads * pairs + within / heads - within;
    }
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

  DEVICE i64 stats_at(int head, int query) const { return stats_offset(row, head, query, T, H); }

  DEVICE void write_lse(float* lse, PerRow shift) const {
#pragma unroll
    for (int r = 0; r < 2; ++r)
      if (own(r) < T && column_of(0) == 0) lse[token(r) * H + head] = shift[r];
  }

  DEVICE void write_stats(float* stats, PerRow lse, PerRow delta) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float* to = stats + stats_at(head, own(r));
      if (column_of(0) == 0) to[0] = lse[r], to[BOX] = delta[r];
    }
  }

  DEVICE Span keys_of(int r) const { return keys_from(min(own(r), T - 1)); }
  DEVICE Span queries_of(int r) const { return queries_from(min(own(r), T - 1)); }

  // Over all the job's rows: the first key that they see, and the end of the queries that see them.
  DEVICE int first_key() const { return keys_from(first).begin; }
  DEVICE int queries_end() const { return queries_from(min(first + height, T) - 1).end; }

 private:
  DEVICE Span keys_from(int query) const {
    return own_keys(query, positions[i64(row) * T + query] % chunk, window);
  }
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

// softmax.cuh's `weight` for a shift in each row, with one FMA for each score in place of a
// subtraction and a product. That rounds the scaled shift, which moves a weight by under 1e-5 if it
// is below 2⁸. A larger shift is subtracted first, as in `weight`.
struct RowShift {
  static constexpr float FACTOR = SCALE * LOG2_E;
  PerRow unscaled, scaled;  // one of the two is zero
  bool any_large;

  DEVICE RowShift(PerRow shift) {
    unscaled = map(shift, [](float e) { return fabsf(e) < 256 / FACTOR ? 0 : e; });
    scaled = (shift - unscaled) * FACTOR;
    any_large = __any_sync(ALL_LANES, unscaled[0] != 0 || unscaled[1] != 0);
  }

  template <int n>
  DEVICE Values<n> weights(Values<n> scores) const {
    if (any_large) scores -= along_rows<Values<n>>(unscaled);
    Values<n> shift = along_rows<Values<n>>(scaled);
    return Values<n>::each([&](int e) { return exp2f(fmaf(scores[e], FACTOR, -shift[e])); });
  }
};

// The online softmax of a lane's two queries, which see these `keys`, as in attention.cu.
struct OnlineSoftmax {
  Span keys[2];
  PerRow total{}, largest{LOWEST, LOWEST};

  // Turns the scores from `key` on into weights, and returns the factor for the sums so far.
  template <int n>
  DEVICE PerRow weigh(Values<n>& scores, int key) {
    return weigh(scores, key, [] {});
  }

  // The same, with a call of between() once the maxima are known.
  template <int n, typename F>
  DEVICE PerRow weigh(Values<n>& scores, int key, F between) {
    mask(scores, key, keys, -infinity());
    PerRow before = largest, chains[2] = {largest, largest};  // which overlap their latencies
#pragma unroll
    for (int t = 0; t < n / 8; ++t)
      chains[t % 2] = fold_rows<Max>(chains[t % 2], tile_of(scores, t));
    largest = PerRow::each([&](int r) { return fmaxf(chains[0][r], chains[1][r]); });
    largest = across_row<Max>(largest);
    between();
    PerRow rescale = weight(before, largest);
    scores = RowShift(largest).weights(scores);
    total = fold_rows<Sum>(total * rescale, scores);
    return rescale;
  }

  // Stores the log-sum-exps, and returns the factor that normalises the sums.
  template <typename Job>
  DEVICE PerRow finish(float* lse, const Job& job) {
    total = across_row<Sum>(total);
    job.write_lse(lse, log_sum_exp(largest, total));
    return map(total, [](float e) { return __fdividef(1, e); });
  }
};

constexpr int KEYS_STAGES = 4;  // of the pipeline in the dk/dv kernel

// A head is loaded in whole boxes. Channels past N enter no score, and their sums are not stored.
constexpr int PADDED = (N + BOX - 1) / BOX * BOX;
using HeadTile = SharedTile<ROWS, PADDED>;

// Stores a warp's part of the block's first `rows` rows, through `results` for 16-byte stores.
DEVICE void write_rows(HeadTile& results, const RegTile<PADDED>& x, real* to, int width, int rows) {
#pragma unroll
  for (int t = 0; t < HEAD_TILES; ++t) results.write(t, rounded(tile_of(x, t)));
  __syncwarp();
  constexpr int LANES = PADDED / RUN;
  int row = warp_row() + lane_index() / LANES, channel = lane_index() % LANES * RUN;
  to += i64(row) * width + channel;
#pragma unroll
  for (int down = 0; down < TILE; down += 32 / LANES)
    if (row + down < rows && channel < N)
      put(to + i64(down) * width, fetch<RUN>(results.at(row + down, channel)));
  __syncwarp();
}

// A stage has room for STEP tokens of two heads. `own` guards the OWN tiles, if any, that hold a
// job's own rows. `stats` has the lse and delta of each stage's queries, or of gathered rows.
template <int STAGES, int OWN = 1, int STEP = BOX>
struct Shared {
  SharedTile<2 * STEP, PADDED> stages[STAGES];
  HeadTile results;
  float stats[KEYS_STAGES][2][BOX];
  Pipeline<STAGES> pipeline;
  Pipeline<OWN> own;

  DEVICE void init() { pipeline.init(), own.init(); }

  // Loads item n: STEP tokens of one head in the upper half, and the same of another in the lower.
  template <typename Job>
  DEVICE Barrier& fill_halves(u32 n, const Job& job, int token, const TensorMap& upper, int column,
                              const TensorMap& lower, int lower_column, int more_bytes = 0) {
    Barrier& barrier = pipeline.acquire(n, sizeof stages[0] + more_bytes);
    for (int top = 0; top < STEP; top += BOX) {
      stages[n % STAGES].fill(top, upper, job.row, token + top, column, barrier);
      stages[n % STAGES].fill(STEP + top, lower, job.row, token + top, lower_column, barrier);
    }
    return barrier;
  }

  // Loads item n: ROWS tokens of one head.
  template <typename Job>
  DEVICE void fill(u32 n, const TensorMap& map, const Job& job, int token, int column) {
    Barrier& barrier = pipeline.acquire(n, sizeof(HeadTile));
    for (int top = 0; top < ROWS; top += BOX)
      stages[n % STAGES].fill(top, map, job.row, token + top, column, barrier);
  }

  DEVICE auto& wait_full(u32 n) { return stages[pipeline.wait_full(n)]; }
  DEVICE void skip(u32 n) { wait_full(n), pipeline.release(n); }

  DEVICE Operands<N> read(u32 n) {
    Operands<N> own = wait_full(n);
    fence_async_proxy();
    pipeline.release(n);
    return own;
  }

  // Stores a warp's rows to (B,T,width) from `column` on.
  DEVICE void write(const RegTile<PADDED>& x, real* to, int width, const Jobs& job, int column) {
    to += (i64(job.row) * job.T + job.first) * width + column;
    write_rows(results, x, to, width, job.T - job.first);
  }
};
