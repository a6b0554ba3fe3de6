// WKV's backward pass over a chunk. See wkv_chunk.cuh and wkv_scan.cuh first.
//
// S is what the forward saved, U is recomputed from it, and dS comes from the next chunk. With
// those known, a chunk's other gradients do not depend on any other chunk.
#pragma once
#include "wkv_scan.cuh"

// A chunk's shared memory in the backward pass. The pairs are overwritten by their gradients.
struct BackwardShared : ChunkShared {
  ChunkTile dY, dX;
  SavedState S;
  SharedTile<N> dS;  // the gradient of S + Uᵀ B + Vᵀ K; in the end it holds the `Leftover`s
  alignas(16) float own[2][CHUNK];  // the diagonals of the gradients of RB and RK
};

// The gradients that have no input's tile to overwrite.
enum Leftover { DLOG_DECAY, DV };

DEVICE void start_loading(SavedState& to, const real* from) {
  constexpr int RUN = 16 / sizeof(real);
#pragma unroll
  for (int i = 0; i < N * N; i += WARPGROUP * RUN) {
    int own = i + own_thread() * RUN;
    copy_async(reinterpret_cast<real*>(to) + own, from + own, true);
  }
}

DEVICE void recompute_recalled(BackwardShared& s, Documents documents) {
  int i = own_tile();
  RoundedState state;
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) state.tiles[c] = s.S[i][c].left();
  s.U.set_tile<TRANS>(0, i, recall<false>(state, s, documents, s.V.left<TRANS>(0, i)));
}

// Carries dS through the chunk, and stores it and dX. Returns this warp's channels of dV.
DEVICE Operand scan_back(Handoff<>& handoff, BackwardShared& s, Chunk chunk, Documents documents) {
  int i = own_tile();
  Operand dy = s.dY.left<TRANS>(0, i);
  Scanned scanned = advance<true>(handoff, s, chunk, documents, dy);
  s.dX.set_tile<TRANS>(0, i, scanned.recalled);
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) s.dS.set_tile(i, c, scanned.state.tiles[c]);
  return read_out<true>(scanned, s, documents, dy);
}

DEVICE void pair_gradient(BackwardShared& s, Documents documents, int pairing) {
  const ChunkTile& dresult = pairing == AB || pairing == AK ? s.dX : s.dY;
  const ChunkTile& mixed = pairing == AB || pairing == RB ? s.U : s.V;
  Tile dpair{};
#pragma unroll
  for (int i = 0; i < HEAD_TILES; ++i) mma(dpair, dresult.left(0, i), mixed.right<TRANS>(0, i));
  s.pairs.set_tile(0, pairing, rounded(documents.before(dpair)));
  PerRow own = diagonal(dpair);
  if (pairing < RB || column_of(0) > 0) return;
  float* to = s.own[pairing - RB];
  to[row_of(0)] = own[0], to[row_of(2)] = own[1];
}

// Overwrites 16 key channels of R, A, B and K with their gradients, as (channel, token).
DEVICE void key_gradients(BackwardShared& s, Documents documents, int c) {
  const ChunkTile& dpairs = s.pairs;

  // Sums over the value channels: the gradients that come through the state.
  Tile dR{}, dA{}, dB{}, dK{}, states{};
#pragma unroll
  for (int i = 0; i < HEAD_TILES; ++i) {
    Operand S = s.S[i][c].left<TRANS>(), dS = s.dS.left<TRANS>(i, c);
    mma(states, S, dS.t());
    mma(dR, S, s.dY.right<TRANS>(0, i));
    mma(dA, S, s.dX.right<TRANS>(0, i));
    mma(dB, dS, s.U.right<TRANS>(0, i));
    mma(dK, dS, s.V.right<TRANS>(0, i));
  }
  PerRow carried = diagonal(states);
  if (documents.starts) {
    auto first = [&](int, int t) { return documents.first(t); };
    auto last = [&](int, int t) { return documents.last(t); };
    dR = where(first, dR), dA = where(first, dA), dB = where(last, dB), dK = where(last, dK);
    carried = PerRow{};
  }

  // Every token's decay scales all of the chunk's outgoing state. The first token's scales the old
  // state alone, after that token has read it.
  Operand R = s.R.left<TRANS>(0, c), A = s.A.left<TRANS>(0, c);
  Operand B = s.B.left<TRANS>(0, c), K = s.K.left<TRANS>(0, c);
  Tile r = widened(R), a = widened(A), b = widened(B), k = widened(K);
  PerRow handed_on = carried + reduce_rows<Sum>(dB * b + dK * k);
  Tile afterwards = where([](int, int t) { return t > 0; }, dA * a);
  PerRow first = carried + reduce_rows<Sum>(dR * r + afterwards);

  mma(dR, B, dpairs.right<TRANS>(0, RB)), mma(dR, K, dpairs.right<TRANS>(0, RK));
  mma(dA, B, dpairs.right<TRANS>(0, AB)), mma(dA, K, dpairs.right<TRANS>(0, AK));
  mma(dB, A, dpairs.right(0, AB)), mma(dB, R, dpairs.right(0, RB));
  mma(dK, A, dpairs.right(0, AK)), mma(dK, R, dpairs.right(0, RK));

  // A token's log-decay is part of g from that token on, and of A's exponent from the next on.
  // For the first token of a chunk or a document these terms cancel, so they are not used there.
  Tile recalled = dA * a, all = dR * r + recalled - dB * b - dK * k;
  Tile later = along_rows(handed_on) + suffix_sums(all) - recalled;
  Tile dlog_decay = where([](int, int t) { return t == 0; }, along_rows(first)) +
                    where([&](int, int t) { return !((documents.starts | 1) >> t & 1); }, later);

  // The diagonal terms never decay. Added any sooner, they would cancel in `all`.
  Tile own_b = along_columns(s.own[0]), own_k = along_columns(s.own[1]);
  s.R.set_tile<TRANS>(0, c, rounded(dR + own_b * b + own_k * k));
  s.A.set_tile<TRANS>(0, c, rounded(dA));
  s.B.set_tile<TRANS>(0, c, rounded(dB + own_b * r));
  s.K.set_tile<TRANS>(0, c, rounded(dK + own_k * r));
  s.dS.set_tile<TRANS>(DLOG_DECAY, c, rounded(dlog_decay));
}

// The gradients of WKV's inputs, which stay in shared memory until each is needed.
struct Gradients {
  BackwardShared& s;
  Decay decay;

  DEVICE Fragment r() const { return s.R.fragment() * decay.factor(); }
  DEVICE Fragment log_decay() const { return s.dS.fragment(DLOG_DECAY); }
  DEVICE Fragment k() const { return s.K.fragment() * decay.inverse(); }
  DEVICE Fragment v() const { return s.dS.fragment(DV); }
  DEVICE Fragment a() const { return s.A.fragment() * decay.factor_before(); }
  DEVICE Fragment b() const { return s.B.fragment() * decay.inverse(); }
};

// The whole backward pass of a chunk.
DEVICE Gradients backward_pass(BlockShared<BackwardShared>& block, Chunk chunk, Inputs x,
                               Fragment dy, Documents documents, const real* saved) {
  BackwardShared& s = block.chunks[chunk.group];
  s.dY.set_fragment(dy);
  Decay decay = absorb_decay(s, chunk, x);
  start_loading(s.S, saved + chunk.number * (N * N));
  compute_pairs(s, chunk, documents);
  wait_for_copies();
  chunk.sync();  // the pairs and S are ready
  recompute_recalled(s, documents);
  Operand dv = scan_back(block.handoff, s, chunk, documents);
  chunk.sync();  // U, dX and dS are ready, and the pairs have been read
  pair_gradient(s, documents, chunk.tile);
  chunk.sync();  // the pairs' gradients are ready
  key_gradients(s, documents, own_tile());
  s.dS.set_tile<TRANS>(DV, own_tile(), dv);
  chunk.sync();  // all gradients are ready
  return {s, decay};
}
