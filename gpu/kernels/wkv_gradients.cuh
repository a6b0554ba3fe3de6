// WKV's backward pass over a span. See wkv_chunk.cuh and wkv_scan.cuh first.
//
// Four warps rebuild each chunk's S from the trace, and four carry dS back through the span.
// With both known, every chunk's remaining gradients are its own business.
#pragma once
#include "wkv_scan.cuh"

// The backward pass's shared memory.
struct Unwound : Prepared {
  Sheet<SPAN> U, dY, dpairs, dlog_decay;
  Sheet<N> S[CHUNKS];
  Pass backward;  // dX, dV, and dS, which is the gradient of S + Uᵀ B + Vᵀ K
  alignas(16) float own[2][SPAN];  // the diagonals of the gradients of RB and RK
};

// A kernel calls this first of all.
DEVICE void start_reading_trace(Span span, const real* traces) {
  Unwound& s = dynamic_shared<Unwound>();
  const real* trace = traces + trace_offset(span);
  s.S[0].fill(trace), s.U.fill(trace + N * N);
}

DEVICE void rebuild_states(Unwound& s) {
  int i = state_row();
  State state;
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) state[c] = widened(s.S[0].left(i, c));
#pragma unroll 1
  for (int n = 0; n + 1 < CHUNKS; ++n) {
    write_to<false>(state, s, n, s.documents[n], s.V.left<FLIPPED>(n, i), s.U.left<FLIPPED>(n, i));
    fade(state, s, n);
#pragma unroll
    for (int c = 0; c < HEAD_TILES; ++c) s.S[n + 1].set_tile(i, c, rounded(state[c]));
  }
}

DEVICE void pair_gradient(Unwound& s, int n, int pairing) {
  const Sheet<SPAN>& dresult = pairing == AB || pairing == AK ? s.backward.recalled : s.dY;
  const Sheet<SPAN>& mixed = pairing == AB || pairing == RB ? s.U : s.V;
  Tile dpair{};
#pragma unroll
  for (int i = 0; i < HEAD_TILES; ++i) mma(dpair, dresult.left(n, i), mixed.right<FLIPPED>(n, i));
  s.dpairs.set_tile(n, pairing, rounded(s.documents[n].before(dpair)));
  PerRow own = diagonal(dpair);
  if (pairing < RB || column_of(0) > 0) return;
  float* to = s.own[pairing - RB] + CHUNK * n;
  to[row_of(0)] = own[0], to[row_of(2)] = own[1];
}

// 16 key channels of chunk n, as (channel, token). R, A, B and K give way to their gradients.
DEVICE void key_gradients(Unwound& s, int n, int c) {
  Documents documents = s.documents[n];

  // Sums over the value channels: the gradients that come through the state.
  Tile dR{}, dA{}, dB{}, dK{}, states{};
#pragma unroll
  for (int i = 0; i < HEAD_TILES; ++i) {
    Operand S = s.S[n].left<FLIPPED>(i, c), dS = s.backward.states[n].left<FLIPPED>(i, c);
    mma(states, S, dS.t());
    mma(dR, S, s.dY.right<FLIPPED>(n, i));
    mma(dA, S, s.backward.recalled.right<FLIPPED>(n, i));
    mma(dB, dS, s.U.right<FLIPPED>(n, i));
    mma(dK, dS, s.V.right<FLIPPED>(n, i));
  }
  PerRow carried = diagonal(states);
  if (documents.starts) {
    auto first = [&](int, int t) { return documents.first(t); };
    auto last = [&](int, int t) { return documents.last(t); };
    dR = where(first, dR), dA = where(first, dA), dB = where(last, dB), dK = where(last, dK);
    carried = PerRow{};
  }

  // Every token's decay scales all that the chunk hands on. The first token's scales just the old
  // state, after that token has recalled from it.
  Operand R = s.R.left<FLIPPED>(n, c), A = s.A.left<FLIPPED>(n, c);
  Operand B = s.B.left<FLIPPED>(n, c), K = s.K.left<FLIPPED>(n, c);
  Tile r = widened(R), a = widened(A), b = widened(B), k = widened(K);
  PerRow handed_on = carried + reduce_rows<Sum>(dB * b + dK * k);
  Tile afterwards = where([](int, int t) { return t > 0; }, dA * a);
  PerRow first = carried + reduce_rows<Sum>(dR * r + afterwards);

  mma(dR, B, s.dpairs.right<FLIPPED>(n, RB)), mma(dR, K, s.dpairs.right<FLIPPED>(n, RK));
  mma(dA, B, s.dpairs.right<FLIPPED>(n, AB)), mma(dA, K, s.dpairs.right<FLIPPED>(n, AK));
  mma(dB, A, s.dpairs.right(n, AB)), mma(dB, R, s.dpairs.right(n, RB));
  mma(dK, A, s.dpairs.right(n, AK)), mma(dK, R, s.dpairs.right(n, RK));

  // A token's log-decay is part of g from that token on, and of A's exponent from the next on.
  // For the first token of a chunk or a document these terms cancel, so they are not used there.
  Tile recalled = dA * a, all = dR * r + recalled - dB * b - dK * k;
  Tile later = along_rows(handed_on) + remaining_sums(all) - recalled;
  Tile dlog_decay = where([](int, int t) { return t == 0; }, along_rows(first)) +
                    where([&](int, int t) { return !((documents.starts | 1) >> t & 1); }, later);

  // What a token reads of its own writing never decays. Added any sooner, it would cancel in `all`.
  Tile own_b = along_columns(s.own[0] + CHUNK * n), own_k = along_columns(s.own[1] + CHUNK * n);
  s.R.set_tile<FLIPPED>(n, c, rounded(dR + own_b * b + own_k * k));
  s.A.set_tile<FLIPPED>(n, c, rounded(dA));
  s.B.set_tile<FLIPPED>(n, c, rounded(dB + own_b * r));
  s.K.set_tile<FLIPPED>(n, c, rounded(dK + own_k * r));
  s.dlog_decay.set_tile<FLIPPED>(n, c, rounded(dlog_decay));
}

// The gradients of WKV's inputs, which stay in shared memory until each is needed.
struct Gradients {
  const Unwound& s;
  Decay decay;

  DEVICE Patch r() const { return s.R.patch() * decay.faded(); }
  DEVICE Patch log_decay() const { return s.dlog_decay.patch(); }
  DEVICE Patch k() const { return s.K.patch() * decay.grown(); }
  DEVICE Patch v() const { return s.backward.output.patch(); }
  DEVICE Patch a() const { return s.A.patch() * decay.faded_before(); }
  DEVICE Patch b() const { return s.B.patch() * decay.grown(); }
};

// The whole backward pass of a span. `at_last` may start loads while the slowest warp finishes.
template <typename AtLast>
DEVICE Gradients backward_pass(Span span, Inputs x, Patch dy, Documents documents, Relay relay,
                               AtLast at_last) {
  Unwound& s = dynamic_shared<Unwound>();
  s.dY.set_patch(dy);
  wait_for_copies();
  Decay decay = absorb(s, span, x, documents);
  if (warp_index() / HEAD_TILES == (WARPS > HEAD_TILES)) rebuild_states(s);  // the idlest four
  scan<true>(s, s.backward, span, relay, s.dY);
  read_out<true>(s, s.backward, s.dY);
  pair_gradient(s, own_chunk(), own_tile());
  __syncthreads();  // the pairs' gradients are ready, and K has been read
  key_gradients(s, own_chunk(), own_tile());
  at_last();
  __syncthreads();  // the keys' gradients are ready
  return {s, decay};
}
