// delta_rule.cu's `delta_rule_gradients` on Hopper, for heads of 128, with the same tensors.
//
// A consumer has 64 key channels. Of the pairs, the first takes M and the second P. They meet in
// shared memory once for each value head, and so does the producer's warp that adds up the terms.
//
// Grid: any, since it is persistent. Block: THREADS. Dynamic shared memory: `Shared`.
#include "delta_gradients.cuh"
#include "warpgroup.cuh"

static_assert(CHUNK == BOX && HEAD_TILES == CONSUMER_WARPS);
constexpr int PRODUCER_REGISTERS = 40;

using TokenTile = SharedTile<CHUNK, N>;
using ByTokens = RegTile<CHUNK>;

struct Stage {
  TokenTile dy, dv, w;
};

// `keys` guards q and k, and `saved` both states. The last two barriers guard `terms` and `dpairs`.
struct Shared {
  Stage stages[2];
  TokenTile q, k;
  SharedTile<ROWS, CHUNK> dpairs;  // the gradient of K Kᵀ, above that of Q Kᵀ
  Operand state[STATE_OPERANDS], dnext[STATE_OPERANDS];
  Factors factors[2];
  GateTerms terms;
  Pipeline<2> heads;
  Pipeline<1> keys, saved;
  Barrier terms_full, terms_empty;

  DEVICE void init() {
    heads.init(), keys.init(), saved.init();
    init_barrier(terms_full, 2 * WARPGROUP), init_barrier(terms_empty, 2 * WARPGROUP + 32);
  }
};

// Key tile c of q or k, by the tokens' tile t.
DEVICE Operand by_tokens(TokenTile& x, int c, int t) {
  u32 bits[4];
  int lane = lane_index();
  ldmatrix<true>(bits, x.at(TILE * t + lane % 8 + lane / 16 * 8, TILE * c + lane / 8 % 2 * RUN));
  return {{{bits[0]}, {bits[1]}, {bits[2]}, {bits[3]}}};
}

DEVICE void add_tile(ByTokens& total, int t, Tile x) {
#pragma unroll
  for (int e = 0; e < 8; ++e) total[8 * t + e] += x[e];
}

// The consumers copy dv to its place.
DEVICE void copy_out(TokenTile& dv, real* to, Chunk chunk) {
#pragma unroll
  for (int first = 0; first < CHUNK * N; first += 2 * WARPGROUP * RUN) {
    u32 i = first + RUN * (threadIdx.x - WARPGROUP), t = i / N;
    if (t < chunk.tokens) put(to + t * chunk.H * N + i % N, fetch<RUN>(dv.at(t, i % N)));
  }
}

// Adds value head n's terms to this warp's channels of dq and dk.
DEVICE void add_head(ByTokens& dq, ByTokens& dk, Shared& s, u32 n, u32 job, real* dv, Chunk chunk) {
  int c = warp_index() - 4;
  Operands<N> state, dnext;
  s.saved.wait_full(n);
  float through = load_states(state.tiles, dnext.tiles, s.state, s.dnext, c);
  fence_async_proxy();
  s.saved.release(n);

  Stage& stage = s.stages[s.heads.wait_full(n)];
  HeadGradients head{s.terms, s.factors[n % 2], c};
  ByTokens written, read, probed, d, products;  // registers hold only two of them at a time
  dnext.times_transposed(written, stage.w, 0);
  copy_out(stage.dv, dv + chunk.values(), chunk);
  s.keys.wait_full(job);
  wait(s.terms_empty, n - 1);
  if (lane_index() == 0) s.terms.through[c] = through;
  wgmma_wait<0>();
  fence_operand(written);
#pragma unroll
  for (int t = 0; t < TILES; ++t)
    add_tile(dk, t, head.to_state(tile_of(written, t), by_tokens(s.k, c, t), t));
  state.times_transposed(read, stage.dy, 0), state.times_transposed(probed, stage.dv, 0);
  wgmma_wait<0>();
  fence_operand(read), fence_operand(probed);
#pragma unroll
  for (int t = 0; t < TILES; ++t) {
    Tile of_q = tile_of(read, t), of_k = tile_of(probed, t);
    head.from_state(of_q, of_k, by_tokens(s.q, c, t), by_tokens(s.k, c, t), t);
    add_tile(dq, t, of_q), add_tile(dk, t, of_k);
  }

  bool is_p = warpgroup() == 2;
  (is_p ? stage.dy : stage.dv).times_transposed(d, 0, stage.w, 0);
  (is_p ? s.q : s.k).times_transposed(products, 0, s.k, 0);
  wgmma_wait<0>();
  fence_operand(d), fence_operand(products);
#pragma unroll
  for (int u = 0; u < TILES; ++u) {
    Pairing at(is_p, c % TILES, u);
    s.dpairs.write(u, rounded(u > at.t ? Tile{} : head.of_pairs(tile_of(d, u), tile_of(products, u), at)));
  }
  Operands<CHUNK> q, k;
#pragma unroll
  for (int t = 0; t < TILES; ++t) q.tiles[t] = by_tokens(s.q, c, t), k.tiles[t] = by_tokens(s.k, c, t);
  fence_async_proxy();
  s.heads.release(n);
  if ((chunk.head + 1) % (chunk.H / chunk.G) == 0) s.keys.release(job);
  arrive(s.terms_full);

  wait(s.terms_full, n);
  k.add_times_transposed(dq, s.dpairs, CHUNK), q.add_times(dk, s.dpairs, CHUNK);
  k.add_times_transposed(dk, s.dpairs, 0), k.add_times(dk, s.dpairs, 0);
  wgmma_wait<0>();
  fence_operand(dq), fence_operand(dk);
  arrive(s.terms_empty);
}

// `w` is `dv` as it comes in. `jobs` is B count G.
extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_delta_rule_gradients(
    const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
    const __grid_constant__ TensorMap dy, const __grid_constant__ TensorMap w,
    const __grid_constant__ TensorMap dvalues, const float* factors, const real* states,
    const real* dstates, real* dq, real* dk, real* dv, float* dbeta, float* dg,
    int T, int H, int G, int first, int count, int jobs) {
  Shared& s = init_shared<Shared>();
  const Factors* all = reinterpret_cast<const Factors*>(factors);
  u32 n = 0;
  auto chunk_of = [&](u32 job, int member) {
    return Chunk::of_job({T, H, G, first, count}, blockIdx.x + job * gridDim.x, member);
  };
  auto has = [&](u32 job) { return blockIdx.x + job * gridDim.x < jobs; };
  if (warpgroup() == 0) {
    take_registers<true, PRODUCER_REGISTERS>();
    for (u32 job = 0; threadIdx.x == 0 && has(job); ++job) {
      for (int member = 0; member < H / G; ++member, ++n) {
        Chunk chunk = chunk_of(job, member);
        Stage& stage = s.stages[n % 2];
        Barrier& full = s.heads.acquire(n, sizeof(Stage) + sizeof(Factors));
        stage.dy.fill(0, dy, chunk.row, chunk.start, chunk.head * N, full);
        stage.w.fill(0, w, chunk.row, chunk.start, chunk.head * N, full);
        stage.dv.fill(0, dvalues, chunk.in_slice, 0, 0, full);
        bulk_copy(&s.factors[n % 2], all + chunk.number, sizeof(Factors), full);
        Barrier& saved = s.saved.acquire(n, sizeof s.state + sizeof s.dnext);
        bulk_copy(s.state, states + chunk.number * N * N, sizeof s.state, saved);
        bulk_copy(s.dnext, dstates + chunk.in_slice * N * N, sizeof s.dnext, saved);
        if (member > 0) continue;
        Barrier& keys = s.keys.acquire(job, 2 * sizeof(TokenTile));
        s.q.fill(0, q, chunk.row, chunk.start, chunk.key_head() * N, keys);
        s.k.fill(0, k, chunk.row, chunk.start, chunk.key_head() * N, keys);
      }
    }
    for (u32 job = 0; warp_index() == 1 && has(job); ++job) {
      for (int member = 0; member < H / G; ++member, ++n) {
        Chunk chunk = chunk_of(job, member);
        Values<OWN> beta = load<OWN>(all[chunk.number].beta + OWN * lane_index());
        float decay = all[chunk.number].from_start[CHUNK - 1];
        wait(s.terms_full, n);
        write_gate_gradients(s.terms, beta, decay, chunk, dbeta, dg);
        arrive(s.terms_empty);
      }
    }
    return;
  }

  take_registers<false, PRODUCER_REGISTERS>();
  for (u32 job = 0; has(job); ++job) {
    ByTokens dqs{}, dks{};
    for (int member = 0; member < H / G; ++member)
      add_head(dqs, dks, s, n++, job, dv, chunk_of(job, member));
#pragma unroll
    for (int t = 0; t < TILES; ++t) {
      write_keys(dq, chunk_of(job, 0), warp_index() - 4, t, tile_of(dqs, t));
      write_keys(dk, chunk_of(job, 0), warp_index() - 4, t, tile_of(dks, t));
    }
  }
}
