// Causal attention on Hopper, for heads of 64, 96 or 128. The algebra is attention.cu's.
//
//   qkv, dqkv (B,T,(H + 2 G) N); y, dy (B,T,H N); positions (B,T); lse (B,T,H)
//   stats (B,H,padded / BOX,2,BOX): each query's lse and delta (dy · y), with T `padded` to ROWS
//
// The forward and dq attend within blocks of `chunk` tokens, which is T unless MoBA adds the rest.
//
// Grid: any, since the kernels are persistent. Block: THREADS. Dynamic shared memory: `Shared<6>`,
// or `KeysShared` for dk and dv.
#include "hopper_attention_mainloop.cuh"

// The pipeline carries the queries, then alternately ROWS keys and their values, last to first.
extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_attention_forward(
    const __grid_constant__ TensorMap qkv, const int* positions, real* y, float* lse,
    int B, int T, int H, int group, int window, int chunk) {
  auto& shared = init_shared<Shared<6>>();
  Jobs job(B, T, H, H, group, window, positions);
  job.chunk = chunk;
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

  ForwardOrder order;
  while (job.next()) {
    int begin = job.first_key();
    OnlineSoftmax softmax{{job.keys_of(0), job.keys_of(1)}};
    Operands<N> q = shared.read(n++);
    RegTile<PADDED> out = attend(shared, n, order, q, softmax, job.first, begin, lse, job);
    shared.write(out, y, H * N, job, job.q_column());
  }
  order.finish();
}

// Writes dq and `stats`. The pipeline carries y, dy and q, then BOX keys above their values.
extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_attention_query_gradients(
    const __grid_constant__ TensorMap dy, const __grid_constant__ TensorMap y,
    const __grid_constant__ TensorMap qkv, const float* lse, const int* positions, float* stats,
    real* dqkv, int B, int T, int H, int group, int window, int chunk) {
  auto& shared = init_shared<Shared<6>>();
  Jobs job(B, T, H, H, group, window, positions);
  job.chunk = chunk;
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

  PingPong<true> order;
  while (job.next()) {
    int key = job.first + BOX, begin = job.first_key();
    QueryRows rows;
    rows.keys[0] = job.keys_of(0), rows.keys[1] = job.keys_of(1);
    rows.lse = PerRow::each([&](int r) { return lse[job.token(r) * H + job.head]; });
    Operands<N> out = shared.read(n++);
    rows.dout = shared.read(n++);
    rows.row_delta = rows.dout.dot(out);
    rows.q = shared.read(n++);
    if (warpgroup() == 1) {  // the last keys are masked for all its queries
      shared.skip(n++), key -= BOX;
      order.acquire(), order.release();
    }

    auto write_stats = [&] { job.write_stats(stats, rows.lse, rows.row_delta); };
    RegTile<PADDED> dq = query_gradients<true>(shared, n, order, rows, key, begin, write_stats);
    shared.write(dq, dqkv, job.width(), job, job.q_column());
  }
  order.finish();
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

  PingPong<true> order;
  int top = BOX * (warpgroup() - 1);
  for (u32 done = 0; job.next(); ++done) {
    int end = warp_uniform(job.queries_end());
    Span queries[2] = {job.queries_of(0), job.queries_of(1)};
    KeyGradients sums(shared, order, done);
    for (int head = 0; head < group; ++head) {
      if (top) {  // the first queries precede all its keys
        shared.skip(n++);
        order.release(), order.acquire();
      }
      n = warp_uniform(n);
      for (int query = job.first + top; query < end; query += BOX, ++n) {
        shared.wait_full(n);
        sums.add(n, [&](RegTile<BOX>& p) { mask(p, query, queries, 0); });
      }
    }
    sums.finish();
    shared.write(sums.dk, dqkv, job.width(), job, job.k_column());
    shared.write(sums.dv, dqkv, job.width(), job, job.v_column());
  }
  order.finish();
}
