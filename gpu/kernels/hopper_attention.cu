// Dense causal attention on Hopper, for heads of 64 or 128. The algebra is attention.cu's.
//
//   qkv, dqkv (B,T,(H + 2 G) N); y, dy (B,T,H N); positions (B,T); log_total (B,T,H)
//   notes (B,H,padded / BOX,2,BOX): the queries' log_total and dy · y, with T `padded` to ROWS
//
// Grid: any, since a block takes one job after another. Block: THREADS. Dynamic shared memory:
// `Shared<6>`, or `KeysShared` for the keys' gradients.
#include "hopper_sweep.cuh"
#include "softmax.cuh"

// x where begin <= column < end for its row, and `otherwise` elsewhere. x starts at column `left`.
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

// The ring has the queries, then keys and values by turns, ROWS at a time from the last ones back.
extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_attention_forward(
    const __grid_constant__ TensorMap qkv, const int* positions, real* y, float* log_total,
    int B, int T, int H, int group) {
  auto& shared = open_shared<Shared<6>>();
  auto& ring = shared.ring;
  Jobs job(B, T, H, H, group, positions);
  u32 n = 0;
  if (is_filler()) {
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
    Span keys[2] = {job.keys_of(0), job.keys_of(1)};
    Operands<N> q = shared.read(n++);

    // The online softmax, as in attention.cu. It runs while the previous weights meet their values.
    Band<N> out{};
    Band<ROWS> scores;
    PerRow total{}, largest = total + LOWEST;
    auto softmax = [&](int key) {
      pin(scores);
      ring.release(n++);
      mask(scores, key, keys, -infinity());
      PerRow before = largest;
      largest = across_row<Max>(fold_rows<Max>(largest, scores));
      PerRow rescale = weight(before, largest);
      scores = weight(scores, along_rows<Band<ROWS>>(largest));
      total = fold_rows<Sum>(total * rescale, scores);
      return rescale;
    };

    q.times_transposed(scores, shared.take(n), 0);
    wait_for_batches<0>();
    softmax(job.first);
    Operands<ROWS> p = scores;
    HeadSheet* v = &shared.take(n);
    for (int key = job.first - ROWS; key + ROWS > begin; key -= ROWS) {
      u32 values = n++;
      auto& k = shared.take(n);
      q.times_transposed(scores, k, 0);
      p.add_times(out, *v, 0);
      wait_for_batches<1>();
      PerRow rescale = softmax(key);
      pin(scores);
      v = &shared.take(n);  // a loop, across which the assembler cannot move the next wait up
      wait_for_batches<0>();
      pin(out);
      ring.release(values);
      out *= along_rows<Band<N>>(rescale);
      p = scores;
    }
    p.add_times(out, *v, 0);
    total = across_row<Sum>(total);
    PerRow shift = normalising(largest, total);
#pragma unroll
    for (int r = 0; r < 2; ++r)
      if (job.own(r) < T && column_of(0) == 0) log_total[job.token(r) * H + job.head] = shift[r];
    wait_for_batches<0>();
    pin(out);
    ring.release(n++);
    out *= along_rows<Band<N>>(map(total, [](float e) { return __fdividef(1, e); }));
    shared.write(out, y, H * N, job, job.q_column());
  }
}

// Writes dq and the notes. The ring has y, dy and q, then BOX keys above their values in each slot.
extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_attention_query_gradients(
    const __grid_constant__ TensorMap dy, const __grid_constant__ TensorMap y,
    const __grid_constant__ TensorMap qkv, const float* log_total, const int* positions, float* notes,
    real* dqkv, int B, int T, int H, int group) {
  auto& shared = open_shared<Shared<6>>();
  auto& ring = shared.ring;
  Jobs job(B, T, H, H, group, positions);
  u32 n = 0;
  if (is_filler()) {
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
    PerRow shift = PerRow::each([&](int r) { return log_total[job.token(r) * H + job.head]; });
    Operands<N> out = shared.read(n++), dout = shared.read(n++);
    Tile products{};  // summed just as dp is, so that where one key takes all, the two cancel
#pragma unroll
    for (int c = 0; c < HEAD_TILES; ++c) mma(products, dout.tiles[c], out.tiles[c].t());
    PerRow mean_dp = diagonal(products);
    Operands<N> q = shared.read(n++);
    if (warpgroup() == 1) shared.skip(n++), key -= BOX;  // those keys follow all its queries

    Band<N> sums{};
    n = agreed(n), key = agreed(key), begin = agreed(begin);
    for (u32 first = n; key + BOX > begin; key -= BOX, ++n) {
      if (N == BOX) q.touch(key % BOX), dout.touch(key % BOX);
      auto& keys_and_values = shared.take(n);
      Band<BOX> scores, dp;
      q.times_transposed(scores, keys_and_values, 0);
      dout.times_transposed(dp, keys_and_values, BOX);
      wait_for_batches<1>();
      pin(scores);
      if (n > first) ring.release(n - 1);
      Band<BOX> p = weight(scores, along_rows<Band<BOX>>(shift));
      mask(p, key, keys, 0);
      pin(p);
      wait_for_batches<0>();
      pin(dp);
      Operands<BOX>(p * (dp - along_rows<Band<BOX>>(mean_dp))).add_times(sums, keys_and_values, 0);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float* note = notes + job.note(job.head, job.own(r));
      if (column_of(0) == 0) note[0] = shift[r], note[BOX] = mean_dp[r];
    }
    wait_for_batches<0>();
    pin(sums);
    ring.release(n - 1);
    shared.write(sums * SCALE, dqkv, job.width(), job, job.q_column());
  }
}

struct KeysShared : Shared<KEYS_SLOTS> {
  HeadSheet k, v;
};

// Writes dk and dv. Here rows are keys, which stay in shared memory. The ring has BOX queries above
// their dy in each slot, for one head of the group after another.
extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_attention_key_gradients(
    const __grid_constant__ TensorMap dy, const __grid_constant__ TensorMap qkv, const float* notes,
    const int* positions, real* dqkv, int B, int T, int H, int group) {
  auto& shared = open_shared<KeysShared>();
  Jobs job(B, T, H / group, H, group, positions);
  u32 n = 0;
  if (is_filler()) {
    if (threadIdx.x > 0) return;
    for (u32 done = 0; job.next(); ++done) {
      int end = job.queries_end();
      Barrier& keys = shared.own.claim(done, 2 * sizeof(HeadSheet));
      for (int top = 0; top < ROWS; top += BOX) {
        shared.k.fill(top, qkv, job.row, job.first + top, job.k_column(), keys);
        shared.v.fill(top, qkv, job.row, job.first + top, job.v_column(), keys);
      }
      for (int head = job.head; head < job.head + group; ++head) {
#pragma unroll 1
        for (int query = job.first; query < end; query += BOX, ++n) {
          constexpr int BYTES = sizeof shared.notes[0];
          Barrier& slot = shared.fill_halves(n, job, query, qkv, head * N, dy, head * N, BYTES);
          copy_bytes(shared.notes[n % KEYS_SLOTS], notes + job.note(head, query), BYTES, slot);
        }
      }
    }
    return;
  }

  int top = BOX * (warpgroup() - 1);
  for (u32 done = 0; job.next(); ++done) {
    int end = agreed(job.queries_end());
    Span queries[2] = {job.queries_of(0), job.queries_of(1)};
    Band<N> dk{}, dv{};
    shared.own.take(done);
    for (int head = 0; head < group; ++head) {
      if (top) shared.skip(n++);  // those queries precede all its keys
      n = agreed(n);
      for (int query = job.first + top; query < end; query += BOX, ++n) {
        auto& queries_and_dys = shared.take(n);
        Band<BOX> scores, dp;
        shared.k.times_transposed(scores, top, queries_and_dys, 0);
        shared.v.times_transposed(dp, top, queries_and_dys, BOX);
        auto noted = [&](int which) {
          const float* own = shared.notes[n % KEYS_SLOTS][which] + column_of(0);
          return Band<BOX>::each([&](int e) { return load<2>(own + e / 4 * 8)[e % 2]; });
        };
        wait_for_batches<1>();
        pin(scores);
        Band<BOX> p = weight(scores, noted(0));
        mask(p, query, queries, 0);
        pin(p);
        wait_for_batches<0>();
        pin(dp);
        Operands<BOX> weights = p, dscores = p * (dp - noted(1));
        weights.add_times(dv, queries_and_dys, BOX);
        dscores.add_times(dk, queries_and_dys, 0);
        wait_for_batches<0>();
        pin(dv), pin(dk);
        shared.ring.release(n);
      }
    }
    shared.own.release(done);
    shared.write(dk * SCALE, dqkv, job.width(), job, job.k_column());
    shared.write(dv, dqkv, job.width(), job, job.v_column());
  }
}
