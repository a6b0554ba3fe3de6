// WKV's backward pass over a span. See wkv_chunk.cuh and wkv_scan.cuh first.
//
// Four warps recompute each chunk's S from what the forward saved, and four carry dS back through
// the span. With both known, the chunks' other gradients are independent of each other.
#pragma once
#include "wkv_scan.cuh"

// The backward pass's shared memory.
struct BackwardShared : SpanShared {
  SharedTile<SPAN> U, dY, dpairs, dlog_decay;
  SharedTile<N> S[CHUNKS];
  Pass backward;  // dX, dV, and dS, which is the gradient of S + Uᵀ B + Vᵀ K
  alignas(16) float own[2][SPAN];  // the diagonals of the gradients of RB and RK
};

// Starts copying the span's S and U. A kernel calls this before anything else.
DEVICE void start_loading_saved(Span span, const real* all_saved) {
  BackwardShared& s = dynamic_shared<BackwardShared>();
  const real* saved = all_saved + saved_offset(span);
  s.S[0].fill(saved), s.U.fill(saved + N * N);
}

DEVICE void rebuild_states(BackwardShared& s) {
  int i = state_row();
  State state;
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) state[c] = widened(s.S[0].left(i, c));
#pragma unroll 1
  for (int n = 0; n + 1 < CHUNKS; ++n) {
    update_state<false>(state, s, n, s.documents[n], s.V.left<TRANS>(n, i), s.U.left<TRANS>(n, i));
    apply_decay(state, s, n);
#pragma unroll
    for (int c = 0; c < HEAD_TILES; ++c) s.S[n + 1].set_tile(i, c, rounded(state[c]));
  }
}

DEVICE void pair_gradient(BackwardShared& s, int n, int pairing) {
  const SharedTile<SPAN>& dresult = pairing == AB || pairing == AK ? s.backward.recalled : s.dY;
  const SharedTile<SPAN>& mixed = pairing == AB || pairing == RB ? s.U : s.V;
  Tile dpair{};
#pragma unroll
  for (int i = 0; i < HEAD_TILES; ++i) mma(dpair, dresult.left(n, i), mixed.right<TRANS>(n, i));
  s.dpairs.set_tile(n, pairing, rounded(s.documents[n].before(dpair)));
  PerRow own = diagonal(dpair);
  if (pairing < RB || column_of(0) > 0) return;
  float* to = s.own[pairing - RB] + CHUNK * n;
  to[row_of(0)] = own[0], to[row_of(2)] = own[1];
}

// Overwrites 16 key channels of R, A, B and K in chunk n with their gradients, as (channel, token).
DEVICE void key_gradients(BackwardShared& s, int n, int c) {
  Documents documents = s.documents[n];

  // Sums over the value channels: the gradients that come through the state.
  Tile dR{}, dA{}, dB{}, dK{}, states{};
#pragma unroll
  for (int i = 0; i < HEAD_TILES; ++i) {
    Operand S = s.S[n].left<TRANS>(i, c), dS = s.backward.states[n].left<TRANS>(i, c);
    mma(states, S, dS.t());
    mma(dR, S, s.dY.right<TRANS>(n, i));
    mma(dA, S, s.backward.recalled.right<TRANS>(n, i));
    mma(dB, dS, s.U.right<TRANS>(n, i));
    mma(dK, dS, s.V.right<TRANS>(n, i));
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
  Operand R = s.R.left<TRANS>(n, c), A = s.A.left<TRANS>(n, c);
  Operand B = s.B.left<TRANS>(n, c), K = s.K.left<TRANS>(n, c);
  Tile r = widened(R), a = widened(A), b = widened(B), k = widened(K);
  PerRow handed_on = carried + reduce_rows<Sum>(dB * b + dK * k);
  Tile afterwards = where([](int, int t) { return t > 0; }, dA * a);
  PerRow first = carried + reduce_rows<Sum>(dR * r + afterwards);

  mma(dR, B, s.dpairs.right<TRANS>(n, RB)), mma(dR, K, s.dpairs.right<TRANS>(n, RK));
  mma(dA, B, s.dpairs.right<TRANS>(n, AB)), mma(dA, K, s.dpairs.right<TRANS>(n, AK));
  mma(dB, A, s.dpairs.right(n, AB)), mma(dB, R, s.dpairs.right(n, RB));
  mma(dK, A, s.dpairs.right(n, AK)), mma(dK, R, s.dpairs.right(n, RK));

  // A token's log-decay is part of g from that token on, and of A's exponent from the next on.
  // For the first token of a chunk or a document these terms cancel, so they are not used there.
  Tile recalled = dA * a, all = dR * r + recalled - dB * b - dK * k;
  Tile later = along_rows(handed_on) + suffix_sums(all) - recalled;
  Tile dlog_decay = where([](int, int t) { return t == 0; }, along_rows(first)) +
                    where([&](int, int t) { return !((documents.starts | 1) >> t & 1); }, later);

  // The diagonal terms never decay. Added any sooner, they would cancel in `all`.
  Tile own_b = along_columns(s.own[0] + CHUNK * n), own_k = along_columns(s.own[1] + CHUNK * n);
  s.R.set_tile<TRANS>(n, c, rounded(dR + own_b * b + own_k * k));
  s.A.set_tile<TRANS>(n, c, rounded(dA));
  s.B.set_tile<TRANS>(n, c, rounded(dB + own_b * r));
  s.K.set_tile<TRANS>(n, c, rounded(dK + own_k * r));
  s.dlog_decay.set_tile<TRANS>(n, c, rounded(dlog_decay));
}

// The gradients of WKV's inputs, which stay in shared memory until each is needed.
struct Gradients {
  const BackwardShared& s;
  Decay decay;

  DEVICE Fragment r() const { return s.R.fragment() * decay.factor(); }
  DEVICE Fragment log_decay() const { return s.dlog_decay.fragment(); }
  DEVICE Fragment k() const { return s.K.fragment() * decay.inverse(); }
  DEVICE Fragment v() const { return s.backward.output.fragment(); }
  DEVICE Fragment a() const { return s.A.fragment() * decay.factor_before(); }
  DEVICE Fragment b() const { return s.B.fragment() * decay.inverse(); }
};

// The whole backward pass of a span. The callback `at_last` can overlap loads with its end.
template <typename AtLast>
DEVICE Gradients backward_pass(Span span, Inputs x, Fragment dy, Documents documents,
                               Handoff handoff, AtLast at_last) {
  BackwardShared& s = dynamic_shared<BackwardShared>();
  s.dY.set_fragment(dy);
  wait_for_copies();
  Decay decay = absorb_decay(s, span, x, documents);
  if (warp_index() / HEAD_TILES == (WARPS > HEAD_TILES)) rebuild_states(s);  // the idlest warps
  scan<true>(s, s.backward, span, handoff, s.dY);
  read_out<true>(s, s.backward, s.dY);
  pair_gradient(s, own_chunk(), own_tile());
  __syncthreads();  // the pairs' gradients are ready, and K has been read
  key_gradients(s, own_chunk(), own_tile());
  at_last();
  __syncthreads();  // the keys' gradients are ready
  return {s, decay};
}
