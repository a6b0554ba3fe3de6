// The sequential part of WKV: handing the state from chunk to chunk. See wkv_chunk.cuh first.
//
// The backward pass is the same recurrence with time reversed and the roles exchanged:
//
//              carries   input   probe   recalled   reader   output
//   forward    S         V       A       U          R        Y
//   backward   dS        dY      B       dX         K        dV
//
// So one function does both. Four warps carry 16 rows of the state each, in registers. They take
// it from the block of the span before, and give it to the next. All other work of those blocks
// runs side by side, so even a single row spreads over the card.
#pragma once
#include "wkv_chunk.cuh"

using State = Tile[HEAD_TILES];

DEVICE int state_row() { return warp_index() % HEAD_TILES; }  // in tiles

// Where the blocks of a head meet, warp by warp. `initial` (null for zeros) and `final` are
// optional. Between blocks the rows lie in `batons` in register order.
struct Relay {
  const float* initial;
  float *final, *batons;
  int* turns;

  DEVICE i64 own(Span span) const { return i64(span.head) * HEAD_TILES + state_row(); }
  DEVICE i64 rows(Span span) const { return own(span) * TILE * N; }
  DEVICE float* baton(Span span, int c) const {
    return batons + rows(span) + TILE * TILE * c + 4 * lane_index();
  }

  DEVICE void take(Span span, State& state) const {
    if (span.step > 0) wait_for_turn(turns + own(span), span.step);
#pragma unroll
    for (int c = 0; c < HEAD_TILES; ++c) {
      if (span.step > 0) {
        Values<4> left = load<4>(baton(span, c)), right = load<4>(baton(span, c) + 128);
        state[c] = Tile::each([&](int e) { return e < 4 ? left[e] : right[e - 4]; });
      } else {
        state[c] = initial ? read_tile(initial + rows(span) + TILE * c, N) : Tile{};
      }
    }
  }

  DEVICE void give(Span span, const State& state) const {
    bool continues = span.step + 1 < span.steps;
#pragma unroll
    for (int c = 0; c < HEAD_TILES; ++c) {
      if (continues) {
        store(baton(span, c), Values<4>::each([&](int e) { return state[c][e]; }));
        store(baton(span, c) + 128, Values<4>::each([&](int e) { return state[c][e + 4]; }));
      } else if (final) {
        write_tile(final + rows(span) + TILE * c, N, state[c]);
      }
    }
    if (continues) give_turn(turns + own(span), span.step + 1);
  }
};

DEVICE void fade(State& state, const Prepared& s, int n) {
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) state[c] *= along_columns(s.decay[n] + TILE * c);
}

// Writes chunk n's input and what it recalled, both (channel, token), into the state.
template <bool BACKWARD>
DEVICE void write_to(State& state, const Prepared& s, int n, Documents documents, Operand input,
                     Operand recalled) {
  if (documents.starts) {
    auto kept = [&](int, int t) { return BACKWARD ? documents.first(t) : documents.last(t); };
    input = rounded(where(kept, widened(input)));
    recalled = rounded(where(kept, widened(recalled)));
#pragma unroll
    for (int c = 0; c < HEAD_TILES; ++c) state[c] = Tile{};
  }
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) mma(state[c], input, (BACKWARD ? s.R : s.K).right(n, c));
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) mma(state[c], recalled, (BACKWARD ? s.A : s.B).right(n, c));
}

// What a chunk multiplied and made, for a warp's 16 value channels, which are the rows.
struct Advanced {
  Operand state[HEAD_TILES], recalled, output;
};

// Carries this warp's rows of the state through chunk n.
template <bool BACKWARD>
DEVICE Advanced advance(State& state, const Prepared& s, int n, Documents documents,
                        Operand input) {
  auto pairs = [&](Pairing pairing) { return s.pairs.right<!BACKWARD>(n, pairing); };
  if (BACKWARD) fade(state, s, n);

  Advanced result;
  Tile probed{}, output{}, solved{};
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) {
    result.state[c] = rounded(state[c]);
    mma(probed, result.state[c], (BACKWARD ? s.B : s.A).right<FLIPPED>(n, c));
    mma(output, result.state[c], (BACKWARD ? s.K : s.R).right<FLIPPED>(n, c));
  }
  auto sees_state = [&](int, int t) { return BACKWARD ? documents.last(t) : documents.first(t); };
  probed = where(sees_state, probed), output = where(sees_state, output);

  mma(probed, input, pairs(BACKWARD ? RB : AK));
  mma(solved, rounded(probed), pairs(AB));
  result.recalled = rounded(solved);
  mma(output, input, pairs(RK));
  mma(output, result.recalled, pairs(BACKWARD ? AK : RB));
  result.output = rounded(output);

  write_to<BACKWARD>(state, s, n, documents, input, result.recalled);
  if (!BACKWARD) fade(state, s, n);
  return result;
}

// Follows `absorb`. keep(n, advanced) stores a chunk's results. The last four warps call
// `meanwhile`, and all call `at_last`, which may start loads while the slowest finishes.
template <bool BACKWARD, typename Keep, typename Meanwhile, typename AtLast>
DEVICE void scan(Prepared& s, Span span, Relay relay, const Sheet<SPAN>& inputs, Keep keep,
                 Meanwhile meanwhile, AtLast at_last) {
  State state;
  bool carries = warp_index() < HEAD_TILES;
  pair_up(s);
  if (carries) relay.take(span, state);
  __syncthreads();  // the pairs are ready
  if (carries) {
    auto step = [&](int i, bool split) {
      int n = BACKWARD ? CHUNKS - 1 - i : i;
      Documents documents = split ? s.documents[n] : Documents{0};
      keep(n, advance<BACKWARD>(state, s, n, documents, inputs.left<FLIPPED>(n, state_row())));
    };
    // The usual span, within one document, gets straight code without masks.
    if (__ballot_sync(ALL_LANES, s.documents[lane_index() % CHUNKS].starts)) {
#pragma unroll 1
      for (int i = 0; i < CHUNKS; ++i) step(i, true);
    } else {
#pragma unroll(FAST ? CHUNKS : 1)
      for (int i = 0; i < CHUNKS; ++i) step(i, false);
    }
    relay.give(span, state);
  }
  if (warp_index() >= WARPS - HEAD_TILES) meanwhile();
  at_last();
  __syncthreads();  // all is kept
}

// What the forward pass leaves of a span for the backward: S before it, and then U.
constexpr int TRACE = (N + SPAN) * N;

DEVICE i64 trace_offset(Span span) {
  return (i64(span.head) * span.steps + span.start / SPAN) * TRACE;
}

struct Wound : Prepared {
  Sheet<SPAN> Y;
  Sheet<N> S;
};

// The whole forward pass of a span. `traces` is null if no backward follows.
template <typename Meanwhile, typename AtLast>
DEVICE const Wound& forward_pass(Span span, Inputs x, Documents documents, Relay relay,
                                 real* traces, Meanwhile meanwhile, AtLast at_last) {
  Wound& s = dynamic_shared<Wound>();
  absorb(s, span, x, documents);
  auto keep = [&](int n, Advanced chunk) {
#pragma unroll
    for (int c = 0; c < HEAD_TILES; ++c)
      if (n == 0) s.S.set_tile(state_row(), c, chunk.state[c]);
    s.U.set_tile<FLIPPED>(n, state_row(), chunk.recalled);
    s.Y.set_tile<FLIPPED>(n, state_row(), chunk.output);
  };
  scan<false>(s, span, relay, s.V, keep, meanwhile, at_last);
  if (traces) {
    real* trace = traces + trace_offset(span);
    s.S.drain(trace), s.U.drain(trace + N * N);
  }
  return s;
}
