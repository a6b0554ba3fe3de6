// The sequential part of WKV: the scan of the state over the chunks. See wkv_chunk.cuh first.
//
// The backward pass is the same recurrence with time reversed and the roles exchanged:
//
//              carries   input   probe   recalled   reader   output
//   forward    S         V       A       U          R        Y
//   backward   dS        dY      B       dX         K        dV
//
// So one function does both. Each of a warpgroup's warps takes 16 rows of the state from shared
// memory, carries them through its chunk in registers, and hands them to the next warpgroup.
#pragma once
#include "wkv_chunk.cuh"

using State = Tile[HEAD_TILES];

struct RoundedState {
  Operand tiles[HEAD_TILES];
};

// A Tile in memory, in the order of its registers.
struct KeptTile {
  Packed<float, 4> halves[2][32];

  DEVICE Tile get() const {
    Values<4> left = unpack(halves[0][lane_index()]), right = unpack(halves[1][lane_index()]);
    return Tile::each([&](int e) { return e < 4 ? left[e] : right[e - 4]; });
  }
  DEVICE void set(Tile x) {
    halves[0][lane_index()] = {{{x[0], x[1]}, {x[2], x[3]}}};
    halves[1][lane_index()] = {{{x[4], x[5]}, {x[6], x[7]}}};
  }
};

using KeptState = KeptTile[HEAD_TILES][HEAD_TILES];

// Hands a state from each chunk's warpgroup to the next one's. A block's hand-offs differ in `ID`,
// which picks their named barriers. Those of ID 0 are `Chunk::sync`'s.
template <int ID = 1>
struct Handoff {
  static_assert(0 < ID && (ID + 1) * WARPGROUPS < 16);
  KeptState tiles;

  DEVICE void receive(Chunk chunk, State& state) const {
    if (WARPGROUPS > 1 && !chunk.first) named_barrier<true>(barrier(chunk.group), 2 * WARPGROUP);
#pragma unroll
    for (int c = 0; c < HEAD_TILES; ++c) state[c] = tiles[own_tile()][c].get();
  }

  DEVICE void send(Chunk chunk, const State& state) {
#pragma unroll
    for (int c = 0; c < HEAD_TILES; ++c) tiles[own_tile()][c].set(state[c]);
    if (WARPGROUPS > 1 && !chunk.last)
      named_barrier<false>(barrier(chunk.group + 1), 2 * WARPGROUP);
  }

 private:
  static DEVICE int barrier(u32 receiver) { return 1 + ID * WARPGROUPS + receiver % WARPGROUPS; }
};

DEVICE void apply_decay(State& state, const ChunkShared& s) {
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) state[c] *= along_columns(s.decay + TILE * c);
}

// Returns what the chunk's probes or readers find in the state, as (channel, token).
template <bool BACKWARD>
DEVICE Tile look_up(const RoundedState& state, const ChunkTile& keys, Documents documents) {
  Tile found{};
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) mma(found, state.tiles[c], keys.right<TRANS>(0, c));
  if (!documents.starts) return found;
  auto sees = [&](int, int t) { return BACKWARD ? documents.last(t) : documents.first(t); };
  return where(sees, found);
}

template <bool BACKWARD>
DEVICE Operand recall(const RoundedState& state, const ChunkShared& s, Documents documents,
                      Operand input) {
  Transposed paired = s.pairs.right<!BACKWARD>(0, BACKWARD ? RB : AK);
  Transposed inverse = s.pairs.right<!BACKWARD>(0, AB);
  Tile probed = look_up<BACKWARD>(state, BACKWARD ? s.B : s.A, documents), solved{};
  mma(probed, input, paired);
  mma(solved, rounded(probed), inverse);
  return rounded(solved);
}

// Adds the chunk's input and what it recalled, both (channel, token), to the state.
template <bool BACKWARD>
DEVICE void update_state(State& state, const ChunkShared& s, Documents documents, Operand input,
                         Operand recalled) {
  if (documents.starts) {
    auto kept = [&](int, int t) { return BACKWARD ? documents.first(t) : documents.last(t); };
    input = rounded(where(kept, widened(input)));
    recalled = rounded(where(kept, widened(recalled)));
#pragma unroll
    for (int c = 0; c < HEAD_TILES; ++c) state[c] = Tile{};
  }
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) mma(state[c], input, (BACKWARD ? s.R : s.K).right(0, c));
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) mma(state[c], recalled, (BACKWARD ? s.A : s.B).right(0, c));
}

// A warp's rows of the state that its chunk multiplies, and its channels of what the chunk recalls.
struct Scanned {
  RoundedState state;
  Operand recalled;
};

// Carries the state through the chunk, whose pairs must be ready.
template <bool BACKWARD, int ID>
DEVICE Scanned advance(Handoff<ID>& handoff, const ChunkShared& s, Chunk chunk, Documents documents,
                       Operand input) {
  State state;
  Scanned scanned;
  handoff.receive(chunk, state);
  if (BACKWARD) apply_decay(state, s);
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) scanned.state.tiles[c] = rounded(state[c]);
  scanned.recalled = recall<BACKWARD>(scanned.state, s, documents, input);
  update_state<BACKWARD>(state, s, documents, input, scanned.recalled);
  if (!BACKWARD) apply_decay(state, s);
  handoff.send(chunk, state);
  return scanned;
}

// Returns this warp's channels of the output, as (channel, token).
template <bool BACKWARD>
DEVICE Operand read_out(const Scanned& scanned, const ChunkShared& s, Documents documents,
                        Operand input) {
  Tile output = look_up<BACKWARD>(scanned.state, BACKWARD ? s.K : s.R, documents);
  mma(output, input, s.pairs.right<!BACKWARD>(0, RK));
  mma(output, scanned.recalled, s.pairs.right<!BACKWARD>(0, BACKWARD ? AK : RB));
  return rounded(output);
}

// What the forward saves of a chunk for the backward: S before it.
using SavedState = SavedTile[HEAD_TILES][HEAD_TILES];

// A block's shared memory.
template <typename PerChunk>
struct BlockShared {
  Handoff<> handoff;
  PerChunk chunks[WARPGROUPS];
};

struct ForwardShared : ChunkShared {
  ChunkTile Y;
};

// The whole forward pass of a chunk. `saved` is null if no backward follows.
DEVICE const ForwardShared& forward_pass(BlockShared<ForwardShared>& block, Chunk chunk, Inputs x,
                                         Documents documents, real* saved) {
  ForwardShared& s = block.chunks[chunk.group];
  absorb_decay(s, chunk, x);
  compute_pairs(s, chunk, documents);
  Operand v = s.V.left<TRANS>(0, own_tile());
  chunk.sync();  // the pairs are ready
  Scanned scanned = advance<false>(block.handoff, s, chunk, documents, v);
  s.Y.set_tile<TRANS>(0, own_tile(), read_out<false>(scanned, s, documents, v));
  if (saved) {
    SavedState& to = reinterpret_cast<SavedState*>(saved)[chunk.number];
#pragma unroll
    for (int c = 0; c < HEAD_TILES; ++c) to[own_tile()][c].set(scanned.state.tiles[c]);
  }
  chunk.sync();  // the output is complete
  return s;
}
