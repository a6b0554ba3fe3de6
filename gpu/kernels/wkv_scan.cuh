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
// runs side by side, the output too, so even a single row spreads over the card.
#pragma once
#include "wkv_chunk.cuh"

using State = Tile[HEAD_TILES];

DEVICE int state_row() { return warp_index() % HEAD_TILES; }  // in tiles

constexpr int TURN_STRIDE = 64;  // so that the blocks which wait do not all ask one cache line

// Where the blocks of a head meet. `initial` (null for zeros) and `final` are optional. Between
// blocks the rows lie in `batons` in register order.
struct Relay {
  const float* initial;
  float *final, *batons;
  int* turns;

  DEVICE int* turn(Span span) const { return turns + i64(span.head) * TURN_STRIDE; }
  DEVICE i64 rows(Span span) const { return (i64(span.head) * N + TILE * state_row()) * N; }
  DEVICE float* baton(Span span, int c) const {
    return batons + rows(span) + TILE * TILE * c + 4 * lane_index();
  }

  DEVICE void take(Span span, State& state) const {
    if (span.step > 0) wait_for_turn(turn(span), span.step);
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

  DEVICE void put(Span span, const State& state) const {
#pragma unroll
    for (int c = 0; c < HEAD_TILES; ++c) {
      if (span.step + 1 < span.steps) {
        store(baton(span, c), Values<4>::each([&](int e) { return state[c][e]; }));
        store(baton(span, c) + 128, Values<4>::each([&](int e) { return state[c][e + 4]; }));
      } else if (final) {
        write_tile(final + rows(span) + TILE * c, N, state[c]);
      }
    }
  }

  // After a barrier that follows `put`.
  DEVICE void pass_on(Span span) const {
    if (threadIdx.x == 0 && span.step + 1 < span.steps) give_turn(turn(span), span.step + 1);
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

// One pass's sheets. `states` are those that the chunks multiply.
struct Pass {
  Sheet<SPAN> recalled, output;
  Sheet<N> states[CHUNKS];
};

template <bool BACKWARD>
DEVICE Tile sees_state(Documents documents, Tile x) {
  return where([&](int, int t) { return BACKWARD ? documents.last(t) : documents.first(t); }, x);
}

// Carries this warp's rows of the state through chunk n.
template <bool BACKWARD>
DEVICE void advance(State& state, const Prepared& s, Pass& pass, int n, Documents documents,
                    Operand input) {
  Transposed probes[HEAD_TILES];
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) probes[c] = (BACKWARD ? s.B : s.A).right<FLIPPED>(n, c);
  Transposed paired = s.pairs.right<!BACKWARD>(n, BACKWARD ? RB : AK);
  Transposed inverse = s.pairs.right<!BACKWARD>(n, AB);
  if (BACKWARD) fade(state, s, n);

  Tile probed{}, solved{};
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) {
    mma(probed, rounded(state[c]), probes[c]);
    pass.states[n].set_tile(state_row(), c, rounded(state[c]));
  }
  probed = sees_state<BACKWARD>(documents, probed);
  mma(probed, input, paired);
  mma(solved, rounded(probed), inverse);
  write_to<BACKWARD>(state, s, n, documents, input, rounded(solved));
  if (!BACKWARD) fade(state, s, n);
  pass.recalled.set_tile<FLIPPED>(n, state_row(), rounded(solved));
}

// Follows `absorb`.
template <bool BACKWARD>
DEVICE void scan(Prepared& s, Pass& pass, Span span, Relay relay, const Sheet<SPAN>& inputs) {
  State state;
  bool carries = warp_index() < HEAD_TILES;
  pair_up(s);
  if (carries) relay.take(span, state);
  __syncthreads();  // the pairs are ready
  if (carries) {
    auto step = [&](int i, bool split) {
      int n = BACKWARD ? CHUNKS - 1 - i : i;
      Documents documents = split ? s.documents[n] : Documents{0};
      advance<BACKWARD>(state, s, pass, n, documents, inputs.left<FLIPPED>(n, state_row()));
    };
    // The usual span, within one document, gets straight code without masks.
    if (__ballot_sync(ALL_LANES, s.documents[lane_index() % CHUNKS].starts)) {
#pragma unroll 1
      for (int i = 0; i < CHUNKS; ++i) step(i, true);
    } else {
#pragma unroll(FAST ? CHUNKS : 1)
      for (int i = 0; i < CHUNKS; ++i) step(i, false);
    }
    relay.put(span, state);
  }
  __syncthreads();  // all is kept, and the state has been put
  relay.pass_on(span);
}

// After the scan, each warp has one tile of a Sheet to itself.
static_assert(WARPS == CHUNKS * HEAD_TILES);
DEVICE int own_tile() { return warp_index() % HEAD_TILES; }

template <bool BACKWARD>
DEVICE void read_out(const Prepared& s, Pass& pass, const Sheet<SPAN>& inputs) {
  int n = own_chunk(), i = own_tile();
  Tile output{};
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c)
    mma(output, pass.states[n].left(i, c), (BACKWARD ? s.K : s.R).right<FLIPPED>(n, c));
  if (s.documents[n].starts) output = sees_state<BACKWARD>(s.documents[n], output);
  mma(output, inputs.left<FLIPPED>(n, i), s.pairs.right<!BACKWARD>(n, RK));
  mma(output, pass.recalled.left<FLIPPED>(n, i), s.pairs.right<!BACKWARD>(n, BACKWARD ? AK : RB));
  pass.output.set_tile<FLIPPED>(n, i, rounded(output));
}

// What the forward pass leaves of a span for the backward: S before it, and then U.
constexpr int TRACE = (N + SPAN) * N;

DEVICE i64 trace_offset(Span span) {
  return (i64(span.head) * span.steps + span.start / SPAN) * TRACE;
}

// While this block waits for its inputs, it asks for those of the block `ahead` places later.
// `traces` is optional.
template <typename... Pointers>
DEVICE void prefetch_ahead(Order order, int ahead, const real* traces, Pointers... tensors) {
  if (blockIdx.x + ahead >= gridDim.x) return;
  Span next(order, blockIdx.x + ahead);
  next.prefetch_all(tensors...);
  if (!traces) return;
#pragma unroll 1
  for (int i = threadIdx.x * LINE; i < TRACE; i += THREADS * LINE)
    prefetch(traces + trace_offset(next) + i);
}

// The forward pass's shared memory.
struct Wound : Prepared {
  Pass forward;
};

// The whole forward pass of a span. `traces` is null if no backward follows.
DEVICE const Wound& forward_pass(Span span, Inputs x, Documents documents, Relay relay,
                                 real* traces) {
  Wound& s = dynamic_shared<Wound>();
  absorb(s, span, x, documents);
  scan<false>(s, s.forward, span, relay, s.V);
  read_out<false>(s, s.forward, s.V);
  if (traces) {
    real* trace = traces + trace_offset(span);
    s.forward.states[0].drain(trace), s.forward.recalled.drain(trace + N * N);
  }
  __syncthreads();  // the output is whole
  return s;
}
