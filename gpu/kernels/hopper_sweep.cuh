// How hopper_attention.cu shares out its work, and what it keeps in shared memory.
#pragma once
#include "documents.cuh"
#include "warpgroup.cuh"

using HeadSheet = Sheet<ROWS, N>;

// A job is ROWS tokens of one head. Late queries have many keys and early ones few, so jobs are
// taken in pairs from both ends of a row. Neighbouring blocks share a head, and so the L2 cache.
struct Jobs {
  const int* positions;
  int B, T, heads, H, group;
  u32 taken = 0;
  int row, head, first;  // a job of keys has the first query head of its group

  DEVICE Jobs(int B, int T, int heads, int H, int group, const int* positions)
      : positions(positions), B(B), T(T), heads(heads), H(H), group(group) {}

  DEVICE u32 per_head() const { return (T + ROWS - 1) / ROWS; }

  DEVICE bool next() {
    u32 pairs = (per_head() + 1) / 2, number = blockIdx.x + taken / 2 * gridDim.x;
    u32 early = number % pairs, late = per_head() - 1 - early;
    first = ROWS * (taken % 2 ? early : late);
    row = number / pairs / heads, head = number / pairs % heads * (H / heads);
    taken += early == late ? 2 : 1;
    return row < B;
  }

  // Where the head stands in a row of qkv.
  DEVICE int q_column() const { return head * N; }
  DEVICE int k_column() const { return (H + head / group) * N; }
  DEVICE int v_column() const { return k_column() + H / group * N; }
  DEVICE int width() const { return (H + 2 * H / group) * N; }

  // A worker's row r: in its row of the batch, and among all tokens. Past T it repeats the last.
  DEVICE int own(int r) const { return first + warp_row() + row_of(2 * r); }
  DEVICE i64 token(int r) const { return i64(row) * T + min(own(r), T - 1); }

  // Where a query's log_total stands in `notes`. Its dy · y is BOX further on.
  DEVICE i64 note(int head, int query) const {
    return 2 * ((i64(row) * H + head) * per_head() * ROWS + query) - query % BOX;
  }

  DEVICE Span keys_of(int r) const {
    int query = min(own(r), T - 1);
    return {query - positions[token(r)], query + 1};
  }
  DEVICE Span queries_of(int r) const { return queries_from(min(own(r), T - 1)); }

  // Of all that the job's rows meet: the first key, and the end of the queries.
  DEVICE int first_key() const { return first - positions[i64(row) * T + first]; }
  DEVICE int queries_end() const { return queries_from(min(first + ROWS, T) - 1).end; }

 private:
  DEVICE Span queries_from(int key) const {
    return own_queries(positions + i64(row) * T, key, T, T);
  }
};

constexpr int KEYS_SLOTS = 4;  // in the kernel of the keys' gradients

// Only that kernel uses `notes`, one for each slot, and `own`, the barriers of its keys.
template <int SLOTS>
struct Shared {
  HeadSheet slots[SLOTS], results;
  float notes[KEYS_SLOTS][2][BOX];
  Ring<SLOTS> ring;
  Ring<1> own;

  DEVICE void open() { ring.open(), own.open(); }

  // Item n is BOX tokens of one head, above the same tokens of another.
  DEVICE Barrier& fill_halves(u32 n, const Jobs& job, int token, const TensorMap& upper, int column,
                              const TensorMap& lower, int lower_column, int more_bytes = 0) {
    Barrier& barrier = ring.claim(n, sizeof(HeadSheet) + more_bytes);
    slots[n % SLOTS].fill(0, upper, job.row, token, column, barrier);
    slots[n % SLOTS].fill(BOX, lower, job.row, token, lower_column, barrier);
    return barrier;
  }

  // Item n is ROWS tokens of one head.
  DEVICE void fill(u32 n, const TensorMap& map, const Jobs& job, int token, int column) {
    Barrier& barrier = ring.claim(n, sizeof(HeadSheet));
    for (int top = 0; top < ROWS; top += BOX)
      slots[n % SLOTS].fill(top, map, job.row, token + top, column, barrier);
  }

  DEVICE HeadSheet& take(u32 n) { return slots[ring.take(n)]; }
  DEVICE void skip(u32 n) { take(n), ring.release(n); }

  DEVICE Operands<N> read(u32 n) {
    Operands<N> own = take(n);
    finish_reading();
    ring.release(n);
    return own;
  }

  // A warp's rows of (B,T,width), from `column` on. On their way they are sorted into whole runs.
  DEVICE void write(const Band<N>& x, real* to, int width, const Jobs& job, int column) {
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
