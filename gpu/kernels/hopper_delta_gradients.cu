// delta_rule.cu's `delta_rule_gradients` on Hopper, with the same tensors.
//
// A consumer has 64 key channels. Of the pairs, the first takes M and the second P, and they meet
// after a job's last value head. One of the producer's warps adds up each head's terms.
//
// Grid: any, since it is persistent. Block: THREADS. Dynamic shared memory: `Shared`.
#include "delta_gradients.cuh"
#include "hopper_delta_tiles.cuh"

constexpr int PRODUCER_REGISTERS = 56;  // with fewer it spills, and the kernel takes a sixth longer

using ByTokens = RegTile<CHUNK>;

struct Stage {
  HeadTile dy, dv, w;
};

// `keys` guards q and k, and `saved` both states. `terms_full` also guards `dpairs`.
struct Shared {
  Stage stages[2];
  HeadTile q, k;
  SharedTile<ROWS, CHUNK> dpairs;  // the gradient of K Kᵀ, above that of Q Kᵀ
  SavedState state, dnext;
  Factors factors[2];
  GateTerms terms;
  Pipeline<2> heads;
  Pipeline<1> keys, saved;
  Barrier terms_full, terms_empty, dpairs_empty;

  DEVICE void init() {
    heads.init(), keys.init(), saved.init();
    init_barrier(terms_full, 2 * WARPGROUP), init_barrier(terms_empty, 32);
    init_barrier(dpairs_empty, 2 * WARPGROUP);
  }
};

// The consumers copy dv to its place.
DEVICE void copy_out(HeadTile& dv, real* to, Chunk chunk) {
#pragma unroll
  for (int first = 0; first < CHUNK * N; first += 2 * WARPGROUP * RUN) {
    u32 i = first + RUN * (threadIdx.x - WARPGROUP), t = i / N;
    auto run = fetch<RUN>(dv.at(t, i % N));
    if (t < chunk.tokens) put(to + (t * chunk.H * N + i % N), run);
  }
}

// Once all but RUNNING wgmma groups are done, adds term(tile, t) of each tile of x to `total`.
template <int RUNNING, typename F>
DEVICE void add_terms(ByTokens& total, ByTokens& x, F term) {
  wgmma_wait<RUNNING>();
  fence_operand(x);
#pragma unroll
  for (int t = 0; t < TILES; ++t) {
    Tile own = term(tile_of(x, t), t);
#pragma unroll
    for (int e = 0; e < 8; ++e) total[8 * t + e] += own[e];
  }
}

// Adds the block's n-th value head to this warp's channels of dq and dk, and its rows of `dpairs`.
// Each product runs while the last one's terms are added.
DEVICE void add_head(ByTokens& dq, ByTokens& dk, Shared& s, u32 n, u32 job, bool is_first, real* dv,
                     Chunk chunk) {
  int c = own_tile();
  Operands<N> state, dnext;
  s.saved.wait_full(n);
#pragma unroll
  for (int i = 0; i < HEAD_TILES; ++i)
    state.tiles[i] = s.state[i][c].left<TRANS>(), dnext.tiles[i] = s.dnext[i][c].left<TRANS>();
  HeadGradients head{s.terms, s.factors[n % 2], c};
  float through = dot(state.tiles, dnext.tiles);
  fence_async_proxy();
  s.saved.release(n);

  Stage& stage = s.stages[s.heads.wait_full(n)];
  bool is_p = warpgroup() == 2;
  ByTokens written, read, probed, d, products;
  dnext.times_transposed(written, stage.w, 0), state.times_transposed(read, stage.dy, 0);
  copy_out(stage.dv, dv + chunk.values(), chunk);
  s.keys.wait_full(job);
  wait(s.terms_empty, n - 1);
  if (lane_index() == 0) s.terms.through[c] = through;
  add_terms<1>(dk, written, [&](Tile x, int t) { return head.written(x, s.k.by_tokens(c, t), t); });
  state.times_transposed(probed, stage.dv, 0);
  add_terms<1>(dq, read, [&](Tile x, int t) { return head.read(x, s.q.by_tokens(c, t), t); });
  (is_p ? stage.dy : stage.dv).times_transposed(d, 0, stage.w, 0);
  (is_p ? s.q : s.k).times_transposed(products, 0, s.k, 0);
  add_terms<2>(dk, probed, [&](Tile x, int t) { return head.probed(x, s.k.by_tokens(c, t), t); });

  wait(s.dpairs_empty, job - 1);
  wgmma_wait<0>();
  fence_operand(d), fence_operand(products);
  Operands<CHUNK> sums(s.dpairs);
  Tile own{};
#pragma unroll
  for (int u = 0; u < TILES; ++u) {  // past the diagonal the decays are 0
    Tile term = head.of_pairs(tile_of(d, u), tile_of(products, u), {is_p, c % TILES, u}, own);
    s.dpairs.write(u, rounded(term + widened(is_first ? Operand{} : sums.tiles[u])));
  }
  head.within(own, is_p, c % TILES);
  fence_async_proxy();
  arrive(s.terms_full);
}

// Adds what comes through the pairs, after the job's last head, which is the block's n-th.
DEVICE void add_pairs(ByTokens& dq, ByTokens& dk, Shared& s, u32 n, u32 job) {
  Operands<CHUNK> q, k;
#pragma unroll
  for (int t = 0; t < TILES; ++t)
    q.tiles[t] = s.q.by_tokens(own_tile(), t), k.tiles[t] = s.k.by_tokens(own_tile(), t);
  fence_async_proxy();
  s.keys.release(job);
  wait(s.terms_full, n);
  k.add_times_transposed(dq, s.dpairs, CHUNK), q.add_times(dk, s.dpairs, CHUNK);
  k.add_times_transposed(dk, s.dpairs, 0), k.add_times(dk, s.dpairs, 0);
  wgmma_wait<0>();
  fence_operand(dq), fence_operand(dk);
  arrive(s.dpairs_empty);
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
#pragma unroll 1
      for (int member = 0; member < H / G; ++member, ++n) {
        Chunk chunk = chunk_of(job, member);
        Stage& stage = s.stages[n % 2];
        Barrier& full = s.heads.acquire(n, sizeof(Stage) + sizeof(Factors));
        stage.dy.fill(dy, chunk, chunk.head, full), stage.w.fill(w, chunk, chunk.head, full);
        stage.dv.SharedTile::fill(0, dvalues, chunk.in_slice, 0, 0, full);
        bulk_copy(&s.factors[n % 2], all + chunk.number, sizeof(Factors), full);
        Barrier& saved = s.saved.acquire(n, sizeof s.state + sizeof s.dnext);
        bulk_copy(s.state, states + chunk.number * N * N, sizeof s.state, saved);
        bulk_copy(s.dnext, dstates + chunk.in_slice * N * N, sizeof s.dnext, saved);
        if (member > 0) continue;
        Barrier& keys = s.keys.acquire(job, 2 * sizeof(HeadTile));
        s.q.fill(q, chunk, chunk.key_head(), keys), s.k.fill(k, chunk, chunk.key_head(), keys);
      }
    }
    for (u32 job = 0; warp_index() == 1 && has(job); ++job) {
#pragma unroll 1
      for (int member = 0; member < H / G; ++member, ++n) {
        Chunk chunk = chunk_of(job, member);
        Values<OWN> beta = load<OWN>(all[chunk.number].beta + OWN * lane_index());
        float decay = all[chunk.number].from_start[CHUNK - 1];
        wait(s.terms_full, n);
        GateSums sums(s.terms);
        arrive(s.terms_empty);
        sums.write(beta, decay, chunk, dbeta, dg);
      }
    }
    return;
  }

  take_registers<false, PRODUCER_REGISTERS>();
  for (u32 job = 0; has(job); ++job) {
    ByTokens dqs{}, dks{};
    for (int member = 0; member < H / G; ++member) {
      if (member > 0) s.heads.release(n++);
      add_head(dqs, dks, s, n, job, member == 0, dv, chunk_of(job, member));
    }
    add_pairs(dqs, dks, s, n, job);
    // Both consumers are done with the last head's stage.
    Transposer& out = reinterpret_cast<Transposer*>(&s.stages[n % 2])[own_tile()];
    Tokens tiles;
    split(tiles, dqs), store_keys(out, dq, chunk_of(job, 0), own_tile(), tiles);
    split(tiles, dks), store_keys(out, dk, chunk_of(job, 0), own_tile(), tiles);
    fence_async_proxy();
    s.heads.release(n++);
  }
}
