// The tile scheduler and the shared memory of hopper_attention.cu.
#pragma once
#include "documents.cuh"
#include "warpgroup.cuh"

using HeadTile = SharedTile<ROWS, N>;

// A persistent tile scheduler. A job is ROWS tokens of one head. To balance the causal mask's load,
// a block takes a late job, then an early one. Neighbouring blocks share a head, and so L2 lines.
struct Jobs {
  const int* positions;
  int B, T, heads, H, group, window;
  u32 taken = 0;
  int row, head, first;  // with keys as rows, `head` is the first query head of their group

  DEVICE Jobs(int B, int T, int heads, int H, int group, int window, const int* positions)
      : positions(positions), B(B), T(T), heads(heads), H(H), group(group), window(window) {}

  DEVICE u32 per_head() const { return (T + ROWS - 1) / ROWS; }

  DEVICE bool next() {
    u32 pairs = (per_head() + 1) / 2, number = blockIdx.x + taken / 2 * gridDim.x;
    u32 early = number % pairs, late = per_head() - 1 - early;
    first = ROWS * (taken % 2 ? early : late);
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
  DEVICE int own(int r) const { return first + warp_row() + row_of(2 * r); }
  DEVICE i64 token(int r) const { return i64(row) * T + min(own(r), T - 1); }

  // The offset of a query's lse in `stats`. Its delta is BOX further on.
  DEVICE i64 stats_at(int head, int query) const {
    return 2 * ((i64(row) * H + head) * per_head() * ROWS + query) - query % BOX;
  }

  DEVICE Span keys_of(int r) const {
    return own_keys(min(own(r), T - 1), positions[token(r)], window);
  }
  DEVICE Span queries_of(int r) const { return queries_from(min(own(r), T - 1)); }

  // Over all the job's rows: the first key that they see, and the end of the queries that see them.
  DEVICE int first_key() const {
    return own_keys(first, positions[i64(row) * T + first], window).begin;
  }
  DEVICE int queries_end() const { return queries_from(min(first + ROWS, T) - 1).end; }

 private:
  DEVICE Span queries_from(int key) const {
    return own_queries(positions + i64(row) * T, key, T, T, window);
  }
};

constexpr int KEYS_STAGES = 4;  // of the pipeline in the dk/dv kernel

// Only that kernel uses `stats`, one entry for each stage, and `own`, the barriers of its k and v.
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
  DEVICE void write(const RegTile<N>& x, real* to, int width, const Jobs& job, int column) {
#pragma unroll
    for (int t = 0; t < HEAD_TILES; ++t) results.write(t, rounded(tile_of(x, t)));
    __syncwarp();
    constexpr int LANES = N / RUN;
    int row = warp_row() + lane_index() / LANES, channel = lane_index() % LANES * RUN;
    to += (i64(job.row) * job.T + job.first + row) * width + column + channel;
#pragma unroll
    for (int down = 0; down < TILE; down += 32 / LANES)
      if (job.first + row + down < job.T)
        put(to + i64(down) * width, fetch<RUN>(results.at(row + down, channel)));
    __syncwarp();
  }
};
