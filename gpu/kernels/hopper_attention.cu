// Causal attention on Hopper, for heads of 64, 96 or 128. The algebra is attention.cu's.
//
//   qkv, dqkv (B,T,(H + 2 G) N); y, dy (B,T,H N); positions (B,T); lse (B,T,H)
//   stats (B,H,padded / BOX,2,BOX): each query's lse and delta (dy · y), with T `padded` to ROWS
//
// Grid: any, since the kernels are persistent. Block: THREADS. Dynamic shared memory: `Shared<6>`,
// or `KeysShared` for dk and dv.
#include "hopper_attention.cuh"

// The pipeline carries the queries, then alternately ROWS keys and their values, last to first.
extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_attention_forward(
    const __grid_constant__ TensorMap qkv, const int* positions, real* y, float* lse,
    int B, int T, int H, int group, int window) {
  auto& shared = init_shared<Shared<6>>();
  auto& pipeline = shared.pipeline;
  Jobs job(B, T, H, H, group, window, positions);
  u32 n = 0;
  if (is_producer()) {
    if (threadIdx.x > 0) return;
    while (job.next()) {
      shared.fill(n++, qkv, job, job.first, job.q_column());
#pragma unroll 1
      for (int key = job.first, begin = job.first_key(); key + ROWS > begin; key -= ROWS) {
        shared.fill(n++, qkv, job, key, job.k_column());
        shared.fill(n++, qkv, job, key, job.v_column());
      }
    }
    return;
  }

  while (job.next()) {
    int begin = job.first_key();
    OnlineSoftmax softmax{{job.keys_of(0), job.keys_of(1)}};
    Operands<N> q = shared.read(n++);

    // The softmax overlaps the previous iteration's p v matmul.
    RegTile<PADDED> out{};
    RegTile<ROWS> scores;
    auto weigh = [&](int key) {
      fence_operand(scores);
      pipeline.release(n++);
      return softmax.weigh(scores, key);
    };

    q.times_transposed(scores, shared.wait_full(n), 0);
    wgmma_wait<0>();
    weigh(job.first);
    Operands<ROWS> p = scores;
    HeadTile* v = &shared.wait_full(n);
    for (int key = job.first - ROWS; key + ROWS > begin; key -= ROWS) {
      u32 values = n++;
      auto& k = shared.wait_full(n);
      q.times_transposed(scores, k, 0);
      p.add_times(out, *v, 0);
      wgmma_wait<1>();
      PerRow rescale = weigh(key);
      fence_operand(scores);
      v = &shared.wait_full(n);  // a loop, so ptxas cannot hoist the next wait above it
      wgmma_wait<0>();
      fence_operand(out);
      pipeline.release(values);
      out *= along_rows<RegTile<PADDED>>(rescale);
      p = scores;
    }
    p.add_times(out, *v, 0);
    PerRow inverse_total = softmax.finish(lse, job);
    wgmma_wait<0>();
    fence_operand(out);
    pipeline.release(n++);
    out *= along_rows<RegTile<PADDED>>(inverse_total);
    shared.write(out, y, H * N, job, job.q_column());
  }
}

// Writes dq and `stats`. The pipeline carries y, dy and q, then BOX keys above their values.
extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_attention_query_gradients(
    const __grid_constant__ TensorMap dy, const __grid_constant__ TensorMap y,
    const __grid_constant__ TensorMap qkv, const float* lse, const int* positions, float* stats,
    real* dqkv, int B, int T, int H, int group, int window) {
  auto& shared = init_shared<Shared<6>>();
  auto& pipeline = shared.pipeline;
  Jobs job(B, T, H, H, group, window, positions);
  u32 n = 0;
  if (is_producer()) {
    if (threadIdx.x > 0) return;
    while (job.next()) {
      shared.fill(n++, y, job, job.first, job.q_column());
      shared.fill(n++, dy, job, job.first, job.q_column());
      shared.fill(n++, qkv, job, job.first, job.q_column());
#pragma unroll 1
      for (int key = job.first + BOX, begin = job.first_key(); key + BOX > begin; key -= BOX)
        shared.fill_halves(n++, job, key, qkv, job.k_column(), qkv, job.v_column());
    }
    return;
  }

  while (job.next()) {
    int key = job.first + BOX, begin = job.first_key();
    Span keys[2] = {job.keys_of(0), job.keys_of(1)};
    PerRow shift = PerRow::each([&](int r) { return lse[job.token(r) * H + job.head]; });
    Operands<N> out = shared.read(n++), dout = shared.read(n++);
    PerRow row_delta = dout.dot(out);
    Operands<N> q = shared.read(n++);
    if (warpgroup() == 1) shared.skip(n++), key -= BOX;  // masked for all its queries

    RegTile<PADDED> sums{};
    n = warp_uniform(n), key = warp_uniform(key), begin = warp_uniform(begin);
    for (u32 first = n; key + BOX > begin; key -= BOX, ++n) {
      if (N == BOX) q.touch(key % BOX), dout.touch(key % BOX);
      auto& kv = shared.wait_full(n);
      RegTile<BOX> scores, dp;
      q.times_transposed(scores, kv, 0);
      dout.times_transposed(dp, kv, BOX);
      wgmma_wait<1>();
      fence_operand(scores);
      if (n > first) pipeline.release(n - 1);
      RegTile<BOX> p = weight(scores, along_rows<RegTile<BOX>>(shift));
      mask(p, key, keys, 0);
      fence_operand(p);
      wgmma_wait<0>();
      fence_operand(dp);
      Operands<BOX>(p * (dp - along_rows<RegTile<BOX>>(row_delta))).add_times(sums, kv, 0);
    }
    job.write_stats(stats, shift, row_delta);
    wgmma_wait<0>();
    fence_operand(sums);
    pipeline.release(n - 1);
    shared.write(sums * SCALE, dqkv, job.width(), job, job.q_column());
  }
}

struct KeysShared : Shared<KEYS_STAGES> {
  HeadTile k, v;
};

// Writes dk and dv. Here rows are keys, which stay in shared memory. Each stage holds BOX queries
// above their dy, for one head of the group after another.
extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_attention_key_gradients(
    const __grid_constant__ TensorMap dy, const __grid_constant__ TensorMap qkv, const float* stats,
    const int* positions, real* dqkv, int B, int T, int H, int group, int window) {
  auto& shared = init_shared<KeysShared>();
  Jobs job(B, T, H / group, H, group, window, positions);
  u32 n = 0;
  if (is_producer()) {
    if (threadIdx.x > 0) return;
    for (u32 done = 0; job.next(); ++done) {
      int end = job.queries_end();
      Barrier& keys = shared.own.acquire(done, 2 * sizeof(HeadTile));
      for (int top = 0; top < ROWS; top += BOX) {
        shared.k.fill(top, qkv, job.row, job.first + top, job.k_column(), keys);
        shared.v.fill(top, qkv, job.row, job.first + top, job.v_column(), keys);
      }
      for (int head = job.head; head < job.head + group; ++head) {
#pragma unroll 1
        for (int query = job.first; query < end; query += BOX, ++n) {
          constexpr int BYTES = sizeof shared.stats[0];
          Barrier& stage = shared.fill_halves(n, job, query, qkv, head * N, dy, head * N, BYTES);
          bulk_copy(shared.stats[n % KEYS_STAGES], stats + job.stats_at(head, query), BYTES, stage);
        }
      }
    }
    return;
  }

  int top = BOX * (warpgroup() - 1);
  for (u32 done = 0; job.next(); ++done) {
    int end = warp_uniform(job.queries_end());
    Span queries[2] = {job.queries_of(0), job.queries_of(1)};
    RegTile<PADDED> dk{}, dv{};
    shared.own.wait_full(done);
    for (int head = 0; head < group; ++head) {
      if (top) shared.skip(n++);  // those queries precede all its keys
      n = warp_uniform(n);
      for (int query = job.first + top; query < end; query += BOX, ++n) {
        auto& queries_and_dys = shared.wait_full(n);
        RegTile<BOX> scores, dp;
        shared.k.times_transposed<N>(scores, top, queries_and_dys, 0);
        shared.v.times_transposed<N>(dp, top, queries_and_dys, BOX);
        auto& [shifts, deltas] = shared.stats[n % KEYS_STAGES];
        wgmma_wait<1>();
        fence_operand(scores);
        RegTile<BOX> p = weight(scores, along_own_columns(shifts));
        mask(p, query, queries, 0);
        fence_operand(p);
        wgmma_wait<0>();
        fence_operand(dp);
        Operands<BOX> weights = p, dscores = p * (dp - along_own_columns(deltas));
        weights.add_times(dv, queries_and_dys, BOX);
        dscores.add_times(dk, queries_and_dys, 0);
        wgmma_wait<0>();
        fence_operand(dv), fence_operand(dk);
        shared.pipeline.release(n);
      }
    }
    shared.own.release(done);
    shared.write(dk * SCALE, dqkv, job.width(), job, job.k_column());
    shared.write(dv, dqkv, job.width(), job, job.v_column());
  }
}
