// The gated delta rule, in chunks.
// Read delta_chunk.cuh, delta_scan.cuh and delta_gradients.cuh first.
//
//   q, k, dq, dk (B,T,G,N): each head serves H / G neighbouring ones of v, w, y, dv, dy (B,T,H,N)
//   beta, g, dbeta, dg (B,T,H); positions (B,T)
//   before, after and their gradients (B,H,N,N), or null. A document's start ignores `before`.
//   For each head's chunks (B,H,chunks): `pairs`, `factors`, and the `states` before them
//
// The backward takes a `Slice` at a time, so that what its two kernels share stays small. That is,
// for the slice's chunks (B,H,count): the gradient of the state after each in `dstates`, and its dv
// in `dvalues`. dv itself replaces w.
#include "delta_gradients.cuh"
#include "delta_tiles.cuh"
#include "triangle.cuh"

struct PairsShared {
  HeadTile q, k;
  alignas(16) float scratch[TILES][TILE * TILE];
};

// One warp computes a chunk's factors. Tokens past the row's end change nothing.
DEVICE void compute_factors(Factors& to, Chunk chunk, const float* beta, const float* g,
                            const int* positions) {
  float betas[OWN], logs[OWN];
  int places[OWN];
#pragma unroll
  for (int i = 0; i < OWN; ++i) {  // all loads are in flight together
    int t = min(OWN * lane_index() + i, chunk.tokens - 1);
    betas[i] = beta[chunk.gate(t)], logs[i] = g[chunk.gate(t)];
    places[i] = positions[chunk.token + t];
  }
  double running[OWN], total = 0;
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    int t = OWN * lane_index() + i;
    to.beta[t] = t < chunk.tokens ? betas[i] : 0;
    if (t < chunk.tokens) total += places[i] == 0 || logs[i] < FORGOTTEN ? FORGOTTEN : logs[i];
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
extern "C" __global__ void __launch_bounds__(THREADS, 4) delta_rule_pairs(
    const real* q, const real* k, const float* beta, const float* g, const int* positions,
    real* pairs, float* factors, int T, int H, int G, int first, int count) {
  PairsShared& s = dynamic_shared<PairsShared>();
  Slice slice{T, H, G, first, count};
  auto chunk_of = [&](int member) { return Chunk::of_job(slice, blockIdx.x, member); };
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
      Tile x = products * own.decays(at) * of_tokens(own.beta, at.s);
      if (!at.is_p && at.t == at.s) x = invert(x, s.scratch[at.t]);
      chunk_of(member).among_all<Pairs>(pairs)[tile].set(rounded(x));
    }
  }
}

using Stage = ScanStage<HeadTile>;

// With two STAGES, one is loaded while the other is in use.
struct ScanShared {
  Stage stages[STAGES];
  Transposer out[WARPS];
};

// What both scans take.
struct ScanTensors {
  const real *q, *k, *values, *pairs;
  const float *factors, *initial;
  float* final;
};

// Calls advance(scan, stage, chunk) for each chunk. A head is divided among `parts` blocks, so that
// few heads still fill the GPU. In each, only the first warps scan, and the others help to copy.
template <bool BACKWARD, typename F>
DEVICE void scan_head(ScanTensors x, Slice slice, int parts, F advance) {
  ScanShared& shared = dynamic_shared<ScanShared>();
  int head = blockIdx.x / parts, warps = WARPS / parts, first = blockIdx.x % parts * warps;
  bool scans = warp_index() < warps;
  bool has_values = u32(HeadTile::own_channel() / TILE - first) < warps;
  auto load = [&](int i) {
    Stage& s = shared.stages[i % STAGES];
    Chunk chunk = chunk_at<BACKWARD>(slice, head, i);
    s.q.fill(x.q + chunk.keys(), slice.G * N, chunk.tokens);
    s.k.fill(x.k + chunk.keys(), slice.G * N, chunk.tokens);
    if (has_values) s.values.fill(x.values + chunk.values(), slice.H * N, chunk.tokens);
    fill(s.pairs, chunk.among_all<const Pairs>(x.pairs));
    fill(s.factors, chunk.among_all<const Factors>(x.factors));
  };

  load(0);
  Scan scan{head, first + warp_index(), shared.out[warp_index()]};
  if (scans) scan.begin(x.initial);
  for (int i = 0; i < slice.count; ++i) {
    if (STAGES == 1 && i > 0) __syncthreads(), load(i);  // the only stage is done
    wait_for_copies();
    __syncthreads();  // this stage has arrived, and the other is done
    if (STAGES == 2 && i + 1 < slice.count) load(i + 1);
    if (scans) advance(scan, shared.stages[i % STAGES], chunk_at<BACKWARD>(slice, head, i));
  }
  if (scans) scan.end(x.final);
}

// Both scans. Grid: B H parts. Block: THREADS. Dynamic shared memory: `ScanShared`.
extern "C" __global__ void __launch_bounds__(THREADS) delta_rule_forward(
    const real* q, const real* k, const real* v, const real* pairs, const float* factors,
    const float* before, float* after, real* states, real* w, real* y,
    int T, int H, int G, int first, int count, int parts) {
  auto advance = [&](Scan& scan, Stage& s, Chunk chunk) { scan.forward(s, chunk, states, w, y); };
  ScanTensors tensors{q, k, v, pairs, factors, before, after};
  scan_head<false>(tensors, {T, H, G, first, count}, parts, advance);
}

// `dafter` may be `dbefore`.
extern "C" __global__ void __launch_bounds__(THREADS) delta_rule_backward(
    const real* q, const real* k, const real* dy, const real* pairs, const float* factors,
    const float* dafter, float* dbefore, real* dstates, real* dvalues,
    int T, int H, int G, int first, int count, int parts) {
  auto advance = [&](Scan& scan, Stage& s, Chunk at) { scan.backward(s, at, dstates, dvalues); };
  ScanTensors tensors{q, k, dy, pairs, factors, dafter, dbefore};
  scan_head<true>(tensors, {T, H, G, first, count}, parts, advance);
}

struct GradientsShared {
  HeadTile q, k;
  union {
    struct {
      HeadTile dy, dv, w;
    } head;
    struct {
      Pairs dpairs;  // the gradients of K Kᵀ and Q Kᵀ
      Transposer out[WARPS];
    } last;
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
  Slice slice{T, H, G, first, count};
  auto chunk_of = [&](int member) { return Chunk::of_job(slice, blockIdx.x, member); };
  int c = warp_index(), tokens = chunk_of(0).tokens;
  s.q.fill(q + chunk_of(0).keys(), G * N, tokens), s.k.fill(k + chunk_of(0).keys(), G * N, tokens);

  Tile dqs[TILES] = {}, dks[TILES] = {}, products[WARP_PAIRS], dproducts[WARP_PAIRS] = {};
  for (int member = 0; member < H / G; ++member) {
    Chunk chunk = chunk_of(member);
    HeadGradients head{s.terms, s.factors[member % 2], c};
    s.head.dy.fill(dy + chunk.values(), H * N, tokens);
    s.head.w.fill(dv + chunk.values(), H * N, tokens);
    s.head.dv.fill(dvalues + chunk.in_slice * CHUNK * N, N);
    fill(s.factors[member % 2], chunk.among_all<const Factors>(factors));
    Operand state[HEAD_TILES], dnext[HEAD_TILES];
#pragma unroll
    for (int i = 0; i < HEAD_TILES; ++i) {
      state[i] = chunk.among_all<const SavedState>(states)[i][c].get().t();
      dnext[i] = chunk.among_slice<const SavedState>(dstates)[i][c].get().t();
    }
    wait_for_copies();
    __syncthreads();  // this head has arrived, and the last one's terms have been added up
    s.head.dv.copy_out(dv + chunk.values(), H * N, tokens);
    float through = dot(state, dnext);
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
      Operand keys = s.k.by_tokens(c, t);
      dqs[t] += head.read(read, s.q.by_tokens(c, t), t);
      dks[t] += head.probed(probed, keys, t) + head.written(written, keys, t);
    }
    for_own_pairs([&](int i, Pairing at) {
      if (member == 0) products[i] = dots(at.is_p ? s.q : s.k, s.k, at);
      Tile d = dots(at.is_p ? s.head.dy : s.head.dv, s.head.w, at), own{};
      dproducts[i] += head.of_pairs(d, products[i], at, own);
      if (at.t == at.s) head.within(own, at.is_p, at.t);
    });
    __syncthreads();  // the terms are complete, and this head has been read
    if (c > 0) continue;
    Values<OWN> beta = load<OWN>(head.factors.beta + OWN * lane_index());
    GateSums(s.terms).write(beta, head.factors.from_start[CHUNK - 1], chunk, dbeta, dg);
  }

  for_own_pairs([&](int i, int tile) { s.last.dpairs[tile].set(rounded(dproducts[i])); });
  __syncthreads();  // `dpairs` is complete
#pragma unroll
  for (int t = 0; t < TILES; ++t) {
#pragma unroll
    for (int u = 0; u <= t; ++u) {
      mma(dqs[t], s.k.by_tokens(c, u), s.last.dpairs[p_tile(t, u)].right<TRANS>());
      mma(dks[t], s.k.by_tokens(c, u), s.last.dpairs[m_tile(t, u)].right<TRANS>());
      mma(dks[u], s.q.by_tokens(c, t), s.last.dpairs[p_tile(t, u)].right());
      mma(dks[u], s.k.by_tokens(c, t), s.last.dpairs[m_tile(t, u)].right());
    }
  }
  store_keys(s.last.out[c], dq, chunk_of(0), c, dqs);
  store_keys(s.last.out[c], dk, chunk_of(0), c, dks);
}
