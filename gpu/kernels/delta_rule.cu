// The gated delta rule, in chunks. Read delta_chunk.cuh, delta_scan.cuh and delta_gradients.cuh first.
//
//   q, k, dq, dk (B,T,G,N): each head serves H / G neighbouring ones of v, w, y, dv, dy (B,T,H,N)
//   beta, g, dbeta, dg (B,T,H); positions (B,T)
//   before, after and their gradients (B,H,N,N), or null. A row that starts a document ignores `before`.
//   For each head's chunks (B,H,chunks): its pairs, its `Factors`, and the state before it in `states`
//
// The backward takes a `Slice` at a time, so that what its two kernels share stays small. That is,
// for the slice's chunks (B,H,count): the gradient of the state after each in `dstates`, and its dv
// in `dvalues`. dv itself replaces w.
#include "delta_gradients.cuh"
#include "delta_scan.cuh"
#include "triangle.cuh"

struct PairsShared {
  HeadTile q, k;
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

// Grid: B chunks G. Block: THREADS. Dynamic shared memory: `PairsShared`.
extern "C" __global__ void __launch_bounds__(THREADS) delta_rule_pairs(
    const real* q, const real* k, const float* beta, const float* g, const int* positions,
    real* pairs, float* factors, int T, int H, int G, int first, int count) {
  PairsShared& s = dynamic_shared<PairsShared>();
  auto chunk_of = [&](int member) { return Chunk::of_job({T, H, G, first, count}, blockIdx.x, member); };
  Factors* all = reinterpret_cast<Factors*>(factors);
  s.q.fill(q + chunk_of(0).keys(), G * N, chunk_of(0).tokens);
  s.k.fill(k + chunk_of(0).keys(), G * N, chunk_of(0).tokens);
  for (int member = warp_index(); member < H / G; member += WARPS)
    compute_factors(all[chunk_of(member).number], chunk_of(member), beta, g, positions);
  wait_for_copies();
  __syncthreads();  // q, k and the factors are there
  for (int tile = warp_index(); tile < PAIRS; tile += WARPS) {
    Pairing at(tile);
    Tile products = dots(at.is_p ? s.q : s.k, s.k, at) * at.factor();
    for (int member = 0; member < H / G; ++member) {
      const Factors& own = all[chunk_of(member).number];
      Tile x = products * own.decays(at) * along_columns(own.beta + TILE * at.s);
      if (!at.is_p && at.t == at.s) x = invert(x, s.scratch[at.t]);
      write_tile(pairs + chunk_of(member).pairs() + tile * TILE * TILE, TILE, x);
    }
  }
}

// Both scans. Grid: B H parts. Block: THREADS. Dynamic shared memory: `ScanShared`.
extern "C" __global__ void __launch_bounds__(THREADS) delta_rule_forward(
    const real* q, const real* k, const real* v, const real* pairs, const float* factors,
    const float* before, float* after, real* states, real* w, real* y,
    int T, int H, int G, int first, int count, int parts) {
  auto advance = [&](State& state, Stage& s, int own) {
    Tile errors[TILES] = {}, outputs[TILES] = {};
    probe(errors, state, s.k), probe(outputs, state, s.q);
#pragma unroll
    for (int t = 0; t < TILES; ++t) {
      Tile start = of_tokens(s.factors.from_start, t);
      errors[t] = widened(s.values.left<TRANS>(t, own)) - start * errors[t];
      outputs[t] *= SCALE * start;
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
      s.errors.set_tile<TRANS>(t, own, rounded(errors[t]));
      s.values.set_tile<TRANS>(t, own, rounded(outputs[t]));
    }
  };
  auto store = [&](Stage& s, Chunk chunk) {
    s.errors.copy_out(w + chunk.values(), H * N, chunk.tokens);
    s.values.copy_out(y + chunk.values(), H * N, chunk.tokens);
  };
  ScanTensors tensors{q, k, v, pairs, factors, before, after};
  scan<false>(tensors, states, {T, H, G, first, count}, parts, advance, store);
}

// `dafter` may be `dbefore`.
extern "C" __global__ void __launch_bounds__(THREADS) delta_rule_backward(
    const real* q, const real* k, const real* dy, const real* pairs, const float* factors,
    const float* dafter, float* dbefore, real* dstates, real* dvalues,
    int T, int H, int G, int first, int count, int parts) {
  auto advance = [&](State& dstate, Stage& s, int own) {
    Tile derrors[TILES] = {};
    Operand doutputs[TILES];
#pragma unroll
    for (int t = 0; t < TILES; ++t) doutputs[t] = s.values.left<TRANS>(t, own);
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
      s.values.set_tile<TRANS>(t, own, rounded(derrors[t]));
    }
  };
  auto store = [&](Stage& s, Chunk chunk) {
    s.values.copy_out(dvalues + chunk.in_slice * CHUNK * N, N);
  };
  ScanTensors tensors{q, k, dy, pairs, factors, dafter, dbefore};
  scan<true>(tensors, dstates, {T, H, G, first, count}, parts, advance, store);
}

struct GradientsShared {
  HeadTile q, k;
  union {
    struct {
      HeadTile dy, dv, w;
    } head;
    Pairs dpairs;  // after the last head: the gradients of K Kᵀ and Q Kᵀ
  };
  Factors factors[2];  // by turns, since one warp still reads those of the last head
  GateTerms terms;
};

// A block takes a chunk of one key head, and its value heads in turn. `dv` has w until then.
// Grid: B count G. Block: THREADS. Dynamic shared memory: `GradientsShared`.
extern "C" __global__ void __launch_bounds__(THREADS) delta_rule_gradients(
    const real* q, const real* k, const real* dy, const real* dvalues, const float* factors,
    const real* states, const real* dstates, real* dq, real* dk, real* dv, float* dbeta, float* dg,
    int T, int H, int G, int first, int count) {
  GradientsShared& s = dynamic_shared<GradientsShared>();
  auto chunk_of = [&](int member) { return Chunk::of_job({T, H, G, first, count}, blockIdx.x, member); };
  int c = warp_index(), tokens = chunk_of(0).tokens;
  s.q.fill(q + chunk_of(0).keys(), G * N, tokens), s.k.fill(k + chunk_of(0).keys(), G * N, tokens);

  Tile dqs[TILES] = {}, dks[TILES] = {}, products[WARP_PAIRS], dproducts[WARP_PAIRS] = {};
  for (int member = 0; member < H / G; ++member) {
    Chunk chunk = chunk_of(member);
    HeadGradients head{s.terms, s.factors[member % 2], c};
    s.head.dy.fill(dy + chunk.values(), H * N, tokens);
    s.head.w.fill(dv + chunk.values(), H * N, tokens);
    s.head.dv.fill(dvalues + chunk.in_slice * CHUNK * N, N);
    fill(s.factors[member % 2], factors, chunk);
    Operand state[HEAD_TILES], dnext[HEAD_TILES];
    float through = load_states(state, dnext, (const Operand*)states + chunk.number * STATE_OPERANDS,
                                (const Operand*)dstates + chunk.in_slice * STATE_OPERANDS, c);
    wait_for_copies();
    __syncthreads();  // this head has arrived, and the last one's terms have been added up
    s.head.dv.copy_out(dv + chunk.values(), H * N, tokens);
    if (lane_index() == 0) s.terms.through[c] = through;
#pragma unroll
    for (int t = 0; t < TILES; ++t) {
      Tile read{}, probed{}, written{};
#pragma unroll
      for (int i = 0; i < HEAD_TILES; ++i) {
        mma(read, state[i], s.head.dy.right<TRANS>(t, i));
        mma(probed, state[i], s.head.dv.right<TRANS>(t, i));
        mma(written, dnext[i], s.head.w.right<TRANS>(t, i));
      }
      Operand keys = s.k.left<TRANS>(t, c);
      head.from_state(read, probed, s.q.left<TRANS>(t, c), keys, t);
      dqs[t] += read, dks[t] += probed + head.to_state(written, keys, t);
    }
    for_own_pairs([&](int i, Pairing at) {
      if (member == 0) products[i] = dots(at.is_p ? s.q : s.k, s.k, at);
      Tile d = dots(at.is_p ? s.head.dy : s.head.dv, s.head.w, at);
      dproducts[i] += head.of_pairs(d, products[i], at);
    });
    __syncthreads();  // the terms are complete, and this head has been read
    if (c > 0) continue;
    Values<OWN> beta = load<OWN>(head.factors.beta + OWN * lane_index());
    write_gate_gradients(s.terms, beta, head.factors.from_start[CHUNK - 1], chunk, dbeta, dg);
  }

  for_own_pairs([&](int i, int tile) { s.dpairs.set_tile(0, tile, rounded(dproducts[i])); });
  __syncthreads();  // `dpairs` is complete
#pragma unroll
  for (int t = 0; t < TILES; ++t) {
#pragma unroll
    for (int u = 0; u <= t; ++u) {
      mma(dqs[t], s.k.left<TRANS>(u, c), s.dpairs.right<TRANS>(0, p_tile(t, u)));
      mma(dks[t], s.k.left<TRANS>(u, c), s.dpairs.right<TRANS>(0, m_tile(t, u)));
      mma(dks[u], s.q.left<TRANS>(t, c), s.dpairs.right(0, p_tile(t, u)));
      mma(dks[u], s.k.left<TRANS>(t, c), s.dpairs.right(0, m_tile(t, u)));
    }
  }
#pragma unroll
  for (int t = 0; t < TILES; ++t)
    write_keys(dq, chunk_of(0), c, t, dqs[t]), write_keys(dk, chunk_of(0), c, t, dks[t]);
}
