// A consumer's matmuls in attention on Hopper, for dense attention and for MoBA's lists alike.
#pragma once
#include "hopper_attention.cuh"

// FlashAttention-3's ping-pong: the two consumers issue their matmuls in alternation, so that one
// does its arithmetic while the other has the tensor cores. Each calls `acquire` and `release` by
// turns, as often as the other does, and `finish` at the kernel's end. The first consumer begins.
template <bool ENABLED>
struct PingPong {
  DEVICE PingPong() {
    if (warpgroup() == 2) release();
  }
  DEVICE void acquire() const {
    if (ENABLED) named_barrier<true>(warpgroup(), 2 * WARPGROUP);
  }
  DEVICE void release() const {
    if (ENABLED) named_barrier<false>(3 - warpgroup(), 2 * WARPGROUP);
  }

  // Takes the last release, so that the block leaves no barrier half complete.
  DEVICE void finish() const {
    if (warpgroup() == 1) acquire();
  }
};

// With wider heads, the forward gains nothing by it.
using ForwardOrder = PingPong<N == BOX>;

// Returns the output of the queries q. From item n on, the pipeline carries alternately ROWS keys
// and their values, from the keys at `last` down to those that include `begin`. The job stores
// the log-sum-exps in `lse`.
template <int STAGES, int OWN, typename Job>
DEVICE RegTile<PADDED> attend(Shared<STAGES, OWN>& shared, u32& n, ForwardOrder order,
                              const Operands<N>& q, OnlineSoftmax softmax, int last, int begin,
                              float* lse, const Job& job) {
  auto& pipeline = shared.pipeline;
  RegTile<PADDED> out{};
  RegTile<ROWS> scores;
  auto weigh = [&](int key, auto between) {
    fence_operand(scores);
    pipeline.release(n++);
    return softmax.weigh(scores, key, between);
  };

  q.times_transposed(scores, shared.wait_full(n), 0);
  wgmma_wait<0>();
  weigh(last, [] {});
  Operands<ROWS> p = scores;
  HeadTile* v = &shared.wait_full(n);
  for (int key = last - ROWS; key + ROWS > begin; key -= ROWS) {
    u32 values = n++;
    auto& k = shared.wait_full(n);
    order.acquire();
    q.times_transposed(scores, k, 0);
    p.add_times(out, *v, 0);
    order.release();

    // The softmax overlaps that p v matmul. With narrow heads it is done once the maxima are, and
    // the rest of the step can fill the gaps between the exponentials.
    auto finish_values = [&] {
      fence_operand(scores);
      v = &shared.wait_full(n);  // a loop, so ptxas cannot hoist the next wait above it
      wgmma_wait<0>();
      fence_operand(out);
      pipeline.release(values);
    };
    wgmma_wait<1>();
    PerRow rescale = weigh(key, [&] {
      if (N == BOX) finish_values();
    });
    if (N != BOX) finish_values();
    out *= along_rows<RegTile<PADDED>>(rescale);
    p = scores;
  }
  p.add_times(out, *v, 0);
  PerRow inverse_total = softmax.finish(lse, job);
  wgmma_wait<0>();
  fence_operand(out);
  pipeline.release(n++);
  return out * along_rows<RegTile<PADDED>>(inverse_total);
}

// What dq needs of a warp's queries: also their dy, lse and delta, and the keys that each sees.
struct QueryRows {
  Operands<N> q, dout;
  PerRow lse, row_delta;
  Span keys[2];
};

// Returns dq. From item n on, the pipeline carries STEP keys above their values, from those at
// `key` down to those that include `begin`. meanwhile() runs beside the last matmul.
// If OVERLAPS, a step begins while the previous one's last matmul runs, which takes more registers.
template <bool OVERLAPS, int STAGES, int OWN, int STEP, typename F>
DEVICE RegTile<PADDED> query_gradients(Shared<STAGES, OWN, STEP>& shared, u32& n,
                                       PingPong<true> order, QueryRows rows, int key, int begin,
                                       F meanwhile) {
  auto& [q, dout, lse, row_delta, keys] = rows;
  RowShift shift = lse;
  auto& pipeline = shared.pipeline;
  RegTile<PADDED> sums{};
  n = warp_uniform(n), key = warp_uniform(key), begin = warp_uniform(begin);
  order.acquire();
  for (u32 first = n; key + STEP > begin; key -= STEP, ++n) {
    if (N == BOX) q.touch(key % BOX), dout.touch(key % BOX);
    auto& kv = shared.wait_full(n);
    RegTile<STEP> scores, dp;
    q.times_transposed(scores, kv, 0);
    dout.times_transposed(dp, kv, STEP);
    order.release();
    wgmma_wait<1>();
    fence_operand(scores);
    if (n > first) pipeline.release(n - 1);
    RegTile<STEP> p = shift.weights(scores);
    mask(p, key, keys, 0);
    fence_operand(p);
    wgmma_wait<0>();
    fence_operand(dp);
    Operands<STEP> dscores = p * (dp - along_rows<RegTile<STEP>>(row_delta));
    order.acquire();
    dscores.add_times(sums, kv, 0);
    if (!OVERLAPS) wgmma_wait<0>();
  }
  order.release();
  meanwhile();
  wgmma_wait<0>();
  fence_operand(sums);
  pipeline.release(n - 1);
  return sums * SCALE;
}

// The sums for dk and dv of a consumer's keys in a block's job number `done`. The job's k and v
// are in `shared`. Each stage there holds BOX queries above their dy, and has their `stats`.
template <typename Memory, typename Order>
struct KeyGradients {
  // With narrow heads, registers suffice to hold k and v, and to begin a step while the previous
  // one's last matmuls run.
  static constexpr bool NARROW = N == BOX;
  static constexpr int STAGES = sizeof(Memory::stages) / sizeof(HeadTile);

  Memory& shared;
  Order order;
  u32 done, latest;
  int top = BOX * (warpgroup() - 1);
  bool busy = false;  // the matmuls of item `latest` may still be running
  Operands<N> k, v;
  RegTile<PADDED> dk{}, dv{};

  DEVICE KeyGradients(Memory& shared, Order order, u32 done)
      : shared(shared), order(order), done(done) {
    shared.own.wait_full(done);
    if (NARROW) k = shared.k, v = shared.v, fence_async_proxy(), shared.own.release(done);
    order.acquire();
  }

  // Adds the terms of item n, which has arrived. hide(p) zeroes the masked weights.
  template <typename F>
  DEVICE void add(u32 n, F hide) {
    const HeadTile& queries_and_dys = shared.stages[n % STAGES];
    auto& [shifts, deltas] = shared.stats[n % STAGES];
    RegTile<BOX> scores, dp;
    if constexpr (NARROW) {
      k.touch(n >> 31), v.touch(n >> 31);  // zero, as no block takes 2³¹ stages
      k.times_transposed(scores, queries_and_dys, 0);
      release_latest<1>();
      v.times_transposed(dp, queries_and_dys, BOX);
    } else {
      shared.k.template times_transposed<N>(scores, top, queries_and_dys, 0);
      shared.v.template times_transposed<N>(dp, top, queries_and_dys, BOX);
    }
    order.release();
    wgmma_wait<1>();
    fence_operand(scores);
    RegTile<BOX> p = weight(scores, along_own_columns(shifts));
    hide(p);
    fence_operand(p);
    wgmma_wait<0>();
    fence_operand(dp);
    Operands<BOX> weights = p, dscores = p * (dp - along_own_columns(deltas));
    order.acquire();
    weights.add_times(dv, queries_and_dys, BOX);
    dscores.add_times(dk, queries_and_dys, 0);
    busy = true, latest = n;
    if (!NARROW) release_latest<0>();
  }

  // Completes dk and dv.
  DEVICE void finish() {
    order.release();
    if (!NARROW) shared.own.release(done);
    release_latest<0>();
    fence_operand(dv), fence_operand(dk);
    dk *= SCALE;
  }

 private:
  // Waits for item `latest`'s matmuls, but not for the LATER_GROUPS, and frees its stage.
  template <int LATER_GROUPS>
  DEVICE void release_latest() {
    wgmma_wait<LATER_GROUPS>();
    if (busy) shared.pipeline.release(latest);
    busy = false;
  }
};
