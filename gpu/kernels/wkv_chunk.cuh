// The chunkwise form of WKV: 16 tokens of one head, as matmuls. Tokens are rows.
//
// Let g be the running sum of the log-decay within the chunk, and absorb it into the keys:
//
//   R = r exp(g)    A = a exp(g of the token before)    B = b exp(-g)    K = k exp(-g)
//
// With S the state before the chunk, and U what each token recalls (S a), the recurrence unrolls to
//
//   U  = (I - before(A Bᵀ))⁻¹ X,  where X = A Sᵀ + before(A Kᵀ) V
//   Y  = R Sᵀ + up_to(R Bᵀ) U + up_to(R Kᵀ) V
//   S' = (S + Uᵀ B + Vᵀ K) diag(exp(g of the last token))
//
// `before` is the strictly causal mask within a document, and `up_to` includes the diagonal.
// The model's log-decay is above -0.61, so exp(-g) stays below 2e4.
//
// This file computes all that does not depend on S.
#pragma once
#include "triangle.cuh"
#include "wkv_span.cuh"

// The document boundaries within a chunk, and the masks that follow from them.
struct Documents {
  u32 starts;  // bit t: token t begins one. A row's first token does not count.

  DEVICE bool first(int token) const { return (starts & ((2u << token) - 1)) == 0; }  // sees S
  DEVICE bool last(int token) const { return starts >> token >> 1 == 0; }             // reaches S'

  DEVICE Tile within(Tile x) const {
    if (!starts) return x;
    return where([&](int t, int s) { return (starts & ((2u << t) - 1)) >> s >> 1 == 0; }, x);
  }
  DEVICE Tile before(Tile x) const { return within(where([](int t, int s) { return s < t; }, x)); }
  DEVICE Tile up_to(Tile x) const { return within(where([](int t, int s) { return s <= t; }, x)); }
};

// Finds the boundaries in a chunk. A row's first token takes the initial state. If the row
// `resumes` an earlier segment, it does so only where it continues that segment's document.
DEVICE Documents find_documents(Chunk chunk, const int* positions, bool resumes = false) {
  int t = lane_index() % CHUNK;
  bool starts = t < chunk.tokens && chunk.start + t + resumes > 0 && !positions[chunk.token + t];
  return {__ballot_sync(ALL_LANES, starts) & 0xffff};
}

// WKV's inputs.
struct Inputs {
  Fragment r, log_decay, k, v, a, b;
};

// The intra-chunk (token by token) matrices, or "pairs". AB's place holds (I - before(A Bᵀ))⁻¹.
enum Pairing { AB, AK, RB, RK };

struct ChunkShared {
  ChunkTile R, A, B, K, V;
  ChunkTile pairs;  // the four side by side
  alignas(16) float decay[N];
  union {
    alignas(16) float warp_decays[HEAD_TILES][N];
    float scratch[CHUNK * CHUNK];
    ChunkTile U;  // only the backward pass stores it
  };
};

// g, the cumulative log-decay within the chunk, and the factors that follow from it.
struct Decay {
  PerChannel before;
  Fragment g;

  DEVICE Fragment factor() const { return exp(g); }
  DEVICE Fragment factor_before() const {
    return exp(each_token([&](int t) { return t ? token_of(g, t - 1) : before; }));
  }
  DEVICE Fragment inverse() const { return exp(-g); }
};

DEVICE Decay running_decay(ChunkShared& s, Chunk chunk, Fragment log_decay) {
  PerChannel total{}, before{};
  Fragment own = each_token([&](int t) {
    if (chunk.has(t)) total += token_of(log_decay, t);
    return total;
  });
  PerChannel others = other_half(total);
  if (lane_index() >= 16) {
    before = others;
    store(s.warp_decays[own_tile()] + own_channel(), others + total);
  }
  chunk.sync();  // the warps' sums are stored, and the last chunk's tiles have been read
#pragma unroll
  for (int back = 1; back < HEAD_TILES; ++back)
    if (back <= chunk.tile) before += load<4>(s.warp_decays[own_tile() - back] + own_channel());
  return {before, each_token([&](int t) { return before + token_of(own, t); })};
}

// Scales the inputs by their decay, and fills all of `s` but the pairs.
DEVICE Decay absorb_decay(ChunkShared& s, Chunk chunk, Inputs x) {
  Decay decay = running_decay(s, chunk, x.log_decay);
  s.R.set_fragment(x.r * decay.factor());
  s.A.set_fragment(x.a * decay.factor_before());
  s.B.set_fragment(x.b * decay.inverse());
  s.K.set_fragment(x.k * decay.inverse());
  s.V.set_fragment(x.v);
  if (own_token() == CHUNK - TOKENS)
    store(s.decay + own_channel(), token_of(decay.factor(), TOKENS - 1));
  chunk.sync();  // the shared tiles are complete
  return decay;
}

// Each warp computes one pairing. The warpgroups invert on different warps, and so schedulers.
DEVICE void compute_pairs(ChunkShared& s, Chunk chunk, Documents documents) {
  int pairing = u32(chunk.tile + chunk.group) % HEAD_TILES;
  const ChunkTile& x = pairing == AB || pairing == AK ? s.A : s.R;
  const ChunkTile& y = pairing == AB || pairing == RB ? s.B : s.K;
  Tile pair{};
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) mma(pair, x.left(0, c), y.right<TRANS>(0, c));
  pair = pairing < RB ? documents.before(pair) : documents.up_to(pair);
  if (pairing == AB) pair = invert(pair, s.scratch);
  s.pairs.set_tile(0, pairing, rounded(pair));
}
