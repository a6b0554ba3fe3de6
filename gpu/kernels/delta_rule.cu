// The gated delta rule, in chunks. Read delta_chunk.cuh, delta_scan.cuh and delta_gradients.cuh first.
//
//   q, k, dq, dk (B,T,G,N): each head serves H / G neighbouring ones of v, w, y, dv, dy (B,T,H,N)
//   beta, g, dbeta, dg (B,T,H); positions (B,T)
//   before, after and their gradients (B,H,N,N), or null. A row that starts a document ignores `before`.
//   For each head's chunks (B,H,chunks): `Pairs`, `Factors`, the state before it in `states`, and
//   the gradient of the state after it in `dstates`.
#include "delta_gradients.cuh"
#include "delta_scan.cuh"
#include "triangle.cuh"

constexpr float FORGOTTEN = -1000;  // a log-decay that leaves exactly nothing

struct PairsShared {
  HeadTile q, k;
  Pairs pairs;
  Factors factors;
  alignas(16) float scratch[TILES][TILE * TILE];
};

// One warp computes a chunk's factors. Tokens past the row's end change nothing.
DEVICE void compute_factors(Factors& to, Chunk chunk, const float* beta, const float* g,
                            const int* positions) {
  double running[OWN], total = 0;
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    int t = OWN * lane_index() + i;
    to.beta[t] = t < chunk.tokens ? beta[chunk.gate(t)] : 0;
    if (t < chunk.tokens) {
      float own = g[chunk.gate(t)];
      total += positions[chunk.token + t] == 0 || own < FORGOTTEN ? FORGOTTEN : own;
    }
    running[i] = total;
  }
  double earlier = other_lanes<false>(total), later = other_lanes<true>(total);
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    int t = OWN * lane_index() + i;
    float high = earlier + running[i];
    to.high[t] = high, to.low[t] = earlier + running[i] - high;
    to.from_start[t] = expf(high), to.to_end[t] = expf(later + (total - running[i]));
  }
}

// Grid: B chunks H. Block: THREADS. Dynamic shared memory: `PairsShared`.
extern "C" __global__ void __launch_bounds__(THREADS) delta_rule_pairs(
    const real* q, const real* k, const float* beta, const float* g, const int* positions,
    real* pairs, float* factors, int T, int H, int G) {
  PairsShared& s = dynamic_shared<PairsShared>();
  u32 chunks = Chunk::count(T), place = blockIdx.x / H;
  Chunk chunk(place / chunks, blockIdx.x % H, place % chunks, T, H, G);
  s.q.fill(q + chunk.keys(), G * N, chunk.tokens), s.k.fill(k + chunk.keys(), G * N, chunk.tokens);
  if (warp_index() == 0) compute_factors(s.factors, chunk, beta, g, positions);
  wait_for_copies();
  __syncthreads();  // q, k and the factors are there
  for (int tile = warp_index(); tile < PAIRS; tile += WARPS) {
    Pairing at(tile);
    Tile x = dots(at.is_p ? s.q : s.k, s.k, at) * s.factors.decays(at) * at.factor();
    x *= along_columns(s.factors.beta + TILE * at.s);
    s.pairs.set_tile(0, tile, rounded(!at.is_p && at.t == at.s ? invert(x, s.scratch[at.t]) : x));
  }
  __syncthreads();  // the pairs are complete
  s.pairs.copy_out(pairs + chunk.pairs());
  constexpr int FLOATS = sizeof(Factors) / sizeof(float);
  for (int i = threadIdx.x; i < FLOATS; i += THREADS)
    factors[chunk.number * FLOATS + i] = reinterpret_cast<const float*>(&s.factors)[i];
}

// Both scans. Block: a number of warps that divides WARPS. Grid: enough for WARPS of them for each
// of the B H heads. Dynamic shared memory: `ScanShared`.
extern "C" __global__ void __launch_bounds__(THREADS) delta_rule_forward(
    const real* q, const real* k, const real* v, const real* pairs, const float* factors,
    const float* before, float* after, real* states, real* w, real* y, int T, int H, int G) {
  auto advance = [&](State& state, const Stage& s, Chunk chunk, const Columns& values) {
    Tile errors[TILES] = {}, outputs[TILES] = {};
    probe(errors, state, s.k), probe(outputs, state, s.q);
#pragma unroll
    for (int t = 0; t < TILES; ++t) {
      Tile start = of_tokens(s.factors.from_start, t);
      errors[t] = widened(values[t]) - start * errors[t], outputs[t] *= SCALE * start;
    }
    solve<false>(errors, s.pairs);
    fade(state, s.factors);
#pragma unroll
    for (int t = 0; t < TILES; ++t) {
      Tile share = of_tokens(s.factors.to_end, t) * of_tokens(s.factors.beta, t);
      write_state(state, share * errors[t], s.k, t);
#pragma unroll
      for (int u = 0; u <= t; ++u)
        mma(outputs[t], rounded(errors[u]), s.pairs.right<TRANS>(0, p_tile(t, u)));
      write_tokens(w, chunk, t, rounded(errors[t])), write_tokens(y, chunk, t, rounded(outputs[t]));
    }
  };
  scan<false>(q, k, v, pairs, factors, before, after, states, T, H, G, advance);
}

extern "C" __global__ void __launch_bounds__(THREADS) delta_rule_backward(
    const real* q, const real* k, const real* dy, const real* pairs, const float* factors,
    const float* dafter, float* dbefore, real* dstates, real* dv, int T, int H, int G) {
  auto advance = [&](State& dstate, const Stage& s, Chunk chunk, const Columns& doutputs) {
    Tile derrors[TILES] = {};
    probe(derrors, dstate, s.k);
#pragma unroll
    for (int u = 0; u < TILES; ++u) {
      derrors[u] *= of_tokens(s.factors.to_end, u) * of_tokens(s.factors.beta, u);
#pragma unroll
      for (int t = u; t < TILES; ++t) mma(derrors[u], doutputs[t], s.pairs.right(0, p_tile(t, u)));
    }
    solve<true>(derrors, s.pairs);
    fade(dstate, s.factors);
#pragma unroll
    for (int t = 0; t < TILES; ++t) {
      Tile start = of_tokens(s.factors.from_start, t);
      write_state(dstate, SCALE * start * widened(doutputs[t]), s.q, t);
      write_state(dstate, -start * derrors[t], s.k, t);
      write_tokens(dv, chunk, t, rounded(derrors[t]));
    }
  };
  scan<true>(q, k, dy, pairs, factors, dafter, dbefore, dstates, T, H, G, advance);
}

// A block takes a chunk of one key head, and its value heads in turn.
// Grid: B chunks G. Block: THREADS. Dynamic shared memory: `GradientsShared`.
extern "C" __global__ void __launch_bounds__(THREADS) delta_rule_gradients(
    const real* q, const real* k, const real* dy, const real* dv, const real* w,
    const float* factors, const real* states, const real* dstates,
    real* dq, real* dk, float* dbeta, float* dg, int T, int H, int G) {
  GradientsShared& s = dynamic_shared<GradientsShared>();
  u32 chunks = Chunk::count(T), place = blockIdx.x / G, group = H / G;
  auto chunk_of = [&](int member) {
    return Chunk(place / chunks, blockIdx.x % G * group + member, place % chunks, T, H, G);
  };
  i64 keys = chunk_of(0).keys();
  int tokens = chunk_of(0).tokens;
  s.q.fill(q + keys, G * N, tokens), s.k.fill(k + keys, G * N, tokens);

  KeyGradients sums;
  Tile products[WARP_PAIRS], dproducts[WARP_PAIRS] = {};
  for (int member = 0; member < group; ++member) {
    Chunk chunk = chunk_of(member);
    s.head.dy.fill(dy + chunk.values(), H * N, tokens);
    s.head.dv.fill(dv + chunk.values(), H * N, tokens);
    s.head.w.fill(w + chunk.values(), H * N, tokens);
    if (warp_index() == 0) s.factors.fill(((const Factors*)factors)[chunk.number]);
    Operand state[HEAD_TILES], dnext[HEAD_TILES];
#pragma unroll
    for (int i = 0; i < HEAD_TILES; ++i) {
      state[i] = reinterpret_cast<const Operand*>(states)[chunk.state(i, warp_index())];
      dnext[i] = reinterpret_cast<const Operand*>(dstates)[chunk.state(i, warp_index())];
    }
    wait_for_copies();
    __syncthreads();  // this head has arrived, and the last one's terms have been added up
    add_state_terms(sums, s, state, dnext);
#pragma unroll
    for (int i = 0; i < WARP_PAIRS; ++i) {
      int tile = warp_index() + WARPS * i;
      if (tile >= PAIRS) break;
      if (member == 0) products[i] = dots(Pairing(tile).is_p ? s.q : s.k, s.k, tile);
      dproducts[i] += pair_terms(s, tile, products[i]);
    }
    __syncthreads();  // the terms are complete, and this head has been read
    if (warp_index() == 0) write_gate_gradients(s.terms, s.factors, chunk, dbeta, dg), __syncwarp();
  }
#pragma unroll
  for (int i = 0; i < WARP_PAIRS; ++i)
    if (warp_index() + WARPS * i < PAIRS)
      s.dpairs.set_tile(0, warp_index() + WARPS * i, rounded(dproducts[i]));
  __syncthreads();  // `dpairs` is complete
  add_pair_terms(sums, s);
#pragma unroll
  for (int t = 0; t < TILES; ++t) {
    i64 corner = keys + TILE * (t * G * N + warp_index());
    write_tile(dq + corner, G * N, sums.dq[t], tokens - TILE * t);
    write_tile(dk + corner, G * N, sums.dk[t], tokens - TILE * t);
  }
}
