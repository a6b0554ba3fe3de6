// The sequential part of WKV: the scan of the state over the chunks. See wkv_chunk.cuh first.
//
// The backward pass is the same recurrence with time reversed and the roles exchanged:
//
//              carries   input   probe   recalled   reader   output
//   forward    S         V       A       U          R        Y
//   backward   dS        dY      B       dX         K        dV
//
// So one function does both. Four warps hold 16 rows of the state each, in registers. They receive
// it from the previous span's block, and hand it to the next (a chained scan). All other work of
// those blocks, the output included, is parallel, so even a single sequence fills the GPU.
#pragma once
#include "wkv_chunk.cuh"

using State = Tile[HEAD_TILES];

DEVICE int state_row() { return warp_index() % HEAD_TILES; }  // in tiles

constexpr int SEMAPHORE_STRIDE = 64;  // so that waiting blocks do not all poll one cache line

// Hands a head's state from block to block through `workspace`, in register order. The semaphore
// counts the spans that are done. `initial` (null for zeros) and `final` are optional.
struct Handoff {
  const float* initial;
  float *final, *workspace;
  int* semaphores;

  DEVICE int* semaphore(Span span) const { return semaphores + i64(span.head) * SEMAPHORE_STRIDE; }
  DEVICE i64 rows(Span span) const { return (i64(span.head) * N + TILE * state_row()) * N; }
  DEVICE float* buffer(Span span, int c) const {
    return workspace + rows(span) + TILE * TILE * c + 4 * lane_index();
  }

  DEVICE void receive(Span span, State& state) const {
    if (span.step > 0) semaphore_wait(semaphore(span), span.step);
#pragma unroll
    for (int c = 0; c < HEAD_TILES; ++c) {
      if (span.step > 0) {
        Values<4> left = load<4>(buffer(span, c)), right = load<4>(buffer(span, c) + 128);
        state[c] = Tile::each([&](int e) { return e < 4 ? left[e] : right[e - 4]; });
      } else {
        state[c] = initial ? read_tile(initial + rows(span) + TILE * c, N) : Tile{};
      }
    }
  }

  DEVICE void send(Span span, const State& state) const {
#pragma unroll
    for (int c = 0; c < HEAD_TILES; ++c) {
      if (span.step + 1 < span.steps) {
        store(buffer(span, c), Values<4>::each([&](int e) { return state[c][e]; }));
        store(buffer(span, c) + 128, Values<4>::each([&](int e) { return state[c][e + 4]; }));
      } else if (final) {
        write_tile(final + rows(span) + TILE * c, N, state[c]);
      }
    }
  }

  // Lets the next block go on. Call it after `send` and a barrier.
  DEVICE void release(Span span) const {
    if (threadIdx.x == 0 && span.step + 1 < span.steps)
      semaphore_release(semaphore(span), span.step + 1);
  }
};

DEVICE void apply_decay(State& state, const SpanShared& s, int n) {
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) state[c] *= along_columns(s.decay[n] + TILE * c);
}

// Adds chunk n's input and what it recalled, both (channel, token), to the state.
template <bool BACKWARD>
DEVICE void update_state(State& state, const SpanShared& s, int n, Documents documents,
                         Operand input, Operand recalled) {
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

// The shared tiles of one direction. `states` has the state that each chunk multiplies.
struct Pass {
  SharedTile<SPAN> recalled, output;
  SharedTile<N> states[CHUNKS];
};

template <bool BACKWARD>
DEVICE Tile sees_state(Documents documents, Tile x) {
  return where([&](int, int t) { return BACKWARD ? documents.last(t) : documents.first(t); }, x);
}

// Carries this warp's rows of the state through chunk n.
template <bool BACKWARD>
DEVICE void advance(State& state, const SpanShared& s, Pass& pass, int n, Documents documents,
                    Operand input) {
  Transposed probes[HEAD_TILES];
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) probes[c] = (BACKWARD ? s.B : s.A).right<TRANS>(n, c);
  Transposed paired = s.pairs.right<!BACKWARD>(n, BACKWARD ? RB : AK);
  Transposed inverse = s.pairs.right<!BACKWARD>(n, AB);
  if (BACKWARD) apply_decay(state, s, n);

  Tile probed{}, solved{};
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) {
    mma(probed, rounded(state[c]), probes[c]);
    pass.states[n].set_tile(state_row(), c, rounded(state[c]));
  }
  probed = sees_state<BACKWARD>(documents, probed);
  mma(probed, input, paired);
  mma(solved, rounded(probed), inverse);
  update_state<BACKWARD>(state, s, n, documents, input, rounded(solved));
  if (!BACKWARD) apply_decay(state, s, n);
  pass.recalled.set_tile<TRANS>(n, state_row(), rounded(solved));
}

// Runs the recurrence over the span's chunks. Call it after `absorb_decay`.
template <bool BACKWARD>
DEVICE void scan(SpanShared& s, Pass& pass, Span span, Handoff handoff,
                 const SharedTile<SPAN>& inputs) {
  State state;
  bool carries = warp_index() < HEAD_TILES;
  compute_pairs(s);
  if (carries) handoff.receive(span, state);
  __syncthreads();  // the pairs are ready
  if (carries) {
    auto step = [&](int i, bool split) {
      int n = BACKWARD ? CHUNKS - 1 - i : i;
      Documents documents = split ? s.documents[n] : Documents{0};
      advance<BACKWARD>(state, s, pass, n, documents, inputs.left<TRANS>(n, state_row()));
    };
    // The usual span lies within one document, and gets unrolled code without masks.
    if (__ballot_sync(ALL_LANES, s.documents[lane_index() % CHUNKS].starts)) {
#pragma unroll 1
      for (int i = 0; i < CHUNKS; ++i) step(i, true);
    } else {
#pragma unroll(FAST ? CHUNKS : 1)
      for (int i = 0; i < CHUNKS; ++i) step(i, false);
    }
    handoff.send(span, state);
  }
  __syncthreads();  // all is stored, and the state has been sent
  handoff.release(span);
}

// After the scan, each warp has one 16x16 tile of the span to itself.
static_assert(WARPS == CHUNKS * HEAD_TILES);
DEVICE int own_tile() { return warp_index() % HEAD_TILES; }

template <bool BACKWARD>
DEVICE void read_out(const SpanShared& s, Pass& pass, const SharedTile<SPAN>& inputs) {
  int n = own_chunk(), i = own_tile();
  Tile output{};
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c)
    mma(output, pass.states[n].left(i, c), (BACKWARD ? s.K : s.R).right<TRANS>(n, c));
  if (s.documents[n].starts) output = sees_state<BACKWARD>(s.documents[n], output);
  mma(output, inputs.left<TRANS>(n, i), s.pairs.right<!BACKWARD>(n, RK));
  mma(output, pass.recalled.left<TRANS>(n, i), s.pairs.right<!BACKWARD>(n, BACKWARD ? AK : RB));
  pass.output.set_tile<TRANS>(n, i, rounded(output));
}

// The elements that the forward saves of a span for the backward: S before the span, and then U.
constexpr int SAVED_SIZE = (N + SPAN) * N;

DEVICE i64 saved_offset(Span span) {
  return (i64(span.head) * span.steps + span.start / SPAN) * SAVED_SIZE;
}

// Prefetches into L2 the inputs of the block `ahead` places later. `saved` may be null.
template <typename... Pointers>
DEVICE void prefetch_ahead(BlockOrder order, int ahead, const real* saved, Pointers... tensors) {
  if (blockIdx.x + ahead >= gridDim.x) return;
  Span next(order, blockIdx.x + ahead);
  next.prefetch_all(tensors...);
  if (!saved) return;
#pragma unroll 1
  for (int i = threadIdx.x * LINE; i < SAVED_SIZE; i += THREADS * LINE)
    prefetch(saved + saved_offset(next) + i);
}

// The forward pass's shared memory.
struct ForwardShared : SpanShared {
  Pass forward;
};

// The whole forward pass of a span. `all_saved` is null if no backward follows.
DEVICE const ForwardShared& forward_pass(Span span, Inputs x, Documents documents, Handoff handoff,
                                         real* all_saved) {
  ForwardShared& s = dynamic_shared<ForwardShared>();
  absorb_decay(s, span, x, documents);
  scan<false>(s, s.forward, span, handoff, s.V);
  read_out<false>(s, s.forward, s.V);
  if (all_saved) {
    real* saved = all_saved + saved_offset(span);
    s.forward.states[0].copy_out(saved), s.forward.recalled.copy_out(saved + N * N);
  }
  __syncthreads();  // the output is complete
  return s;
}
