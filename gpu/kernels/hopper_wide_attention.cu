// hopper_attention.cu for heads of 256, with the same tensors, grid and block.
//
// One accumulator of 256 channels takes half of a thread's registers. So q, dy, k and v all stay in
// shared memory, which has room for seven tiles of BOX tokens, and dk and dv have a consumer each.
//
// Dynamic shared memory: `WideShared`, or `KeysShared` for dk and dv.
#include "attention_rows.cuh"
#include "hopper_attention.cuh"

using TokenTile = SharedTile<BOX, N>;

// OWN tiles hold a job's rows until it ends. The pipeline carries the columns, a tile to a stage.
template <int OWN, int STAGES>
struct WideShared {
  TokenTile rows[OWN], stages[STAGES];
  Pipeline<STAGES> pipeline;
  Pipeline<1> own;

  DEVICE void init() { pipeline.init(), own.init(); }

  // Loads item n: BOX tokens of one head.
  DEVICE Barrier& fill(u32 n, const TensorMap& map, const Jobs& job, int token, int column,
                       int more_bytes = 0) {
    Barrier& barrier = pipeline.acquire(n, sizeof(TokenTile) + more_bytes);
    stages[n % STAGES].fill(0, map, job.row, token, column, barrier);
    return barrier;
  }

  // Loads the job's ROWS queries into the two tiles from `first` on, one for each consumer.
  DEVICE void fill_queries(int first, const TensorMap& map, const Jobs& job, Barrier& barrier) {
    for (int i = 0; i < 2; ++i)
      rows[first + i].fill(0, map, job.row, job.first + BOX * i, job.q_column(), barrier);
  }

  DEVICE TokenTile& wait_full(u32 n) { return stages[pipeline.wait_full(n)]; }
  DEVICE void skip(u32 n) { wait_full(n), pipeline.release(n); }

  // Returns the consumer's last tile of keys. The first consumer's queries precede the job's last.
  DEVICE int skip_to_diagonal(u32& n, const Jobs& job) {
    if (warpgroup() == 1) skip(n++), skip(n++);
    n = warp_uniform(n);
    return warp_uniform(job.first + BOX * (warpgroup() - 1));
  }
};

// Stores a warp's rows to (B,T,width) from `column` on. No shared memory is left to pass through.
DEVICE void write(const RegTile<N>& x, real* to, int width, const Jobs& job, int column) {
#pragma unroll
  for (int r = 0; r < 2; ++r)
    write_row<HEAD_TILES>(to + job.token(r) * width + column, job.own(r) < job.T, r,
                          [&](int c) { return tile_of(x, c); });
}

// The pipeline carries alternately keys and their values, last to first.
extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_wide_attention_forward(
    const __grid_constant__ TensorMap qkv, const int* positions, real* y, float* lse,
    int B, int T, int H, int group, int window) {
  auto& shared = init_shared<WideShared<2, 5>>();
  auto& pipeline = shared.pipeline;
  Jobs job(B, T, H, H, group, window, positions);
  u32 n = 0;
  if (is_producer()) {
    if (threadIdx.x > 0) return;
    for (u32 done = 0; job.next(); ++done) {
      int begin = job.first_key();
      shared.fill_queries(0, qkv, job, shared.own.acquire(done, sizeof shared.rows));
#pragma unroll 1
      for (int key = job.first + BOX; key + BOX > begin; key -= BOX) {
        shared.fill(n++, qkv, job, key, job.k_column());
        shared.fill(n++, qkv, job, key, job.v_column());
      }
    }
    return;
  }

  const TokenTile& q = shared.rows[warpgroup() - 1];
  for (u32 done = 0; job.next(); ++done) {
    OnlineSoftmax softmax{{job.keys_of(0), job.keys_of(1)}};
    int begin = warp_uniform(job.first_key()), key = shared.skip_to_diagonal(n, job);
    RegTile<N> out{};
    RegTile<BOX> scores;
    auto weigh = [&] {
      fence_operand(scores);
      pipeline.release(n++);
      return softmax.weigh(scores, key);
    };

    shared.own.wait_full(done);
    q.times_transposed(scores, 0, shared.wait_full(n), 0);
    wgmma_wait<0>();
    weigh();
    Operands<BOX> p = scores;
    TokenTile* v = &shared.wait_full(n);
    for (key -= BOX; key + BOX > begin; key -= BOX) {
      u32 values = n++;
      q.times_transposed(scores, 0, shared.wait_full(n), 0);
      p.add_times(out, *v, 0);
      wgmma_wait<1>();
      PerRow rescale = weigh();
      fence_operand(scores);
      v = &shared.wait_full(n);  // a loop, so ptxas cannot hoist the next wait above it
      wgmma_wait<0>();
      fence_operand(out);
      pipeline.release(values);
      out *= along_rows<RegTile<N>>(rescale);
      p = scores;
    }
    shared.own.release(done);
    p.add_times(out, *v, 0);
    PerRow inverse_total = softmax.finish(lse, job);
    wgmma_wait<0>();
    fence_operand(out);
    pipeline.release(n++);
    write(out * along_rows<RegTile<N>>(inverse_total), y, H * N, job, job.q_column());
  }
}

// Writes dq and `stats`. The pipeline carries each consumer's y, then alternately values and their
// keys. Values are released sooner, so with them first, three stages keep one always under way.
extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_wide_attention_query_gradients(
    const __grid_constant__ TensorMap dy, const __grid_constant__ TensorMap y,
    const __grid_constant__ TensorMap qkv, const float* lse, const int* positions, float* stats,
    real* dqkv, int B, int T, int H, int group, int window) {
  auto& shared = init_shared<WideShared<4, 3>>();
  auto& pipeline = shared.pipeline;
  Jobs job(B, T, H, H, group, window, positions);
  u32 n = 0;
  if (is_producer()) {
    if (threadIdx.x > 0) return;
    for (u32 done = 0; job.next(); ++done) {
      int begin = job.first_key();
      shared.fill(n++, y, job, job.first, job.q_column());
      shared.fill(n++, y, job, job.first + BOX, job.q_column());
      Barrier& own = shared.own.acquire(done, sizeof shared.rows);
      shared.fill_queries(0, dy, job, own), shared.fill_queries(2, qkv, job, own);
#pragma unroll 1
      for (int key = job.first + BOX; key + BOX > begin; key -= BOX) {
        shared.fill(n++, qkv, job, key, job.v_column());
        shared.fill(n++, qkv, job, key, job.k_column());
      }
    }
    return;
  }

  int half = warpgroup() - 1;
  TokenTile &dout = shared.rows[half], &q = shared.rows[2 + half];
  for (u32 done = 0; job.next(); ++done) {
    Span keys[2] = {job.keys_of(0), job.keys_of(1)};
    PerRow shift = PerRow::each([&](int r) { return lse[job.token(r) * H + job.head]; });
    int begin = warp_uniform(job.first_key());
    shared.skip(n + 1 - half);
    Operands<N> out = shared.wait_full(n + half);
    fence_async_proxy();
    pipeline.release(n + half), n += 2;
    shared.own.wait_full(done);
    PerRow row_delta = Operands<N>(dout).dot(out);
    fence_async_proxy();
    job.write_stats(stats, shift, row_delta);

    RegTile<N> sums{};
    for (int key = shared.skip_to_diagonal(n, job); key + BOX > begin; key -= BOX, n += 2) {
      RegTile<BOX> scores, dp;
      dout.times_transposed(dp, 0, shared.wait_full(n), 0);
      const TokenTile& k = shared.wait_full(n + 1);
      q.times_transposed(scores, 0, k, 0);
      wgmma_wait<1>();
      pipeline.release(n);
      wgmma_wait<0>();
      fence_operand(dp), fence_operand(scores);
      RegTile<BOX> p = weight(scores, along_rows<RegTile<BOX>>(shift));
      mask(p, key, keys, 0);
      Operands<BOX>(p * (dp - along_rows<RegTile<BOX>>(row_delta))).add_times(sums, k, 0);
      wgmma_wait<0>();
      fence_operand(sums);
      pipeline.release(n + 1);
    }
    shared.own.release(done);
    write(sums * SCALE, dqkv, job.width(), job, job.q_column());
  }
}

// Each stage comes with one of its queries' `stats`: dy with their delta, and q with their lse.
struct KeysShared : WideShared<2, KEYS_STAGES> {
  float stats[KEYS_STAGES][BOX];
  Packed<float, 4> p[BOX / 8][WARPGROUP];
  Pipeline<1> handoff;

  DEVICE void init() { WideShared::init(), handoff.init(WARPGROUP); }

  // Passes tile i of the probabilities from each thread to its twin in the other consumer.
  DEVICE void send(u32 i, const RegTile<BOX>& x) {
    Barrier& full = handoff.wait_empty(i);
#pragma unroll
    for (int run = 0; run < BOX / 8; ++run)
      store(own_run(run), Values<4>::each([&](int e) { return x[4 * run + e]; }));
    arrive(full), handoff.release(i);
  }

  DEVICE RegTile<BOX> receive(u32 i) {
    handoff.wait_full(i);
    auto x = RegTile<BOX>::each([&](int e) { return load<4>(own_run(e / 4))[e % 4]; });
    handoff.release(i);
    return x;
  }

 private:
  DEVICE float* own_run(int run) { return &p[run][threadIdx.x % WARPGROUP].pairs[0].first; }
};

// Writes dk and dv. Here rows are keys, and both consumers have the same BOX of them. The pipeline
// carries alternately dy and q, for one head of the group after another.
//
//   consumer  holds  computes               and adds
//   first     v      dp = v dyᵀ             dk += p (dp - delta) q
//   second    k      p from k qᵀ, for both  dv += p dy
extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_wide_attention_key_gradients(
    const __grid_constant__ TensorMap dy, const __grid_constant__ TensorMap qkv, const float* stats,
    const int* positions, real* dqkv, int B, int T, int H, int group, int window) {
  auto& shared = init_shared<KeysShared>();
  Jobs job(B, T, H / group, H, group, window, positions, BOX);
  u32 n = 0;
  if (is_producer()) {
    if (threadIdx.x > 0) return;
    auto fill = [&](const TensorMap& map, int query, int head, const float* own_stats) {
      constexpr int BYTES = sizeof shared.stats[0];
      Barrier& stage = shared.fill(n, map, job, query, head * N, BYTES);
      bulk_copy(shared.stats[n++ % KEYS_STAGES], own_stats, BYTES, stage);
    };
    for (u32 done = 0; job.next(); ++done) {
      int end = job.queries_end();
      Barrier& own = shared.own.acquire(done, sizeof shared.rows);
      shared.rows[0].fill(0, qkv, job.row, job.first, job.v_column(), own);
      shared.rows[1].fill(0, qkv, job.row, job.first, job.k_column(), own);
      for (int head = job.head; head < job.head + group; ++head) {
#pragma unroll 1
        for (int query = job.first; query < end; query += BOX) {
          const float* lse = stats + job.stats_at(head, query);
          fill(dy, query, head, lse + BOX), fill(qkv, query, head, lse);
        }
      }
    }
    return;
  }

  int second = warpgroup() - 1;
  for (u32 done = 0; job.next(); ++done) {
    int end = warp_uniform(job.queries_end());
    Span queries[2] = {job.queries_of(0), job.queries_of(1)};
    RegTile<N> sums{};
    shared.own.wait_full(done);
    for (int head = 0; head < group; ++head) {
      n = warp_uniform(n);
      for (int query = job.first; query < end; query += BOX, n += 2) {
        u32 multiplied = n + second, added = n + 1 - second;
        RegTile<BOX> x;
        shared.rows[second].times_transposed(x, 0, shared.wait_full(multiplied), 0);
        RegTile<BOX> lse_or_delta = along_own_columns(shared.stats[multiplied % KEYS_STAGES]);
        wgmma_wait<0>();
        fence_operand(x);
        x -= lse_or_delta;
        shared.pipeline.release(multiplied);
        if (second) {
          x = weight(x, {});  // lse has been subtracted
          mask(x, query, queries, 0);
          shared.send(n / 2, x);
        } else {
          x *= shared.receive(n / 2);
        }
        Operands<BOX>(x).add_times(sums, shared.wait_full(added), 0);
        wgmma_wait<0>();
        fence_operand(sums);
        shared.pipeline.release(added);
      }
    }
    shared.own.release(done);
    if (!second) sums *= SCALE;
    write(sums, dqkv, job.width(), job, second ? job.v_column() : job.k_column());
  }
}
