// The sequential part of the gated delta rule: the scan of the state. See delta_chunk.cuh first.
//
// As in wkv_scan.cuh, a warp holds 16 rows of the state (value channels) in registers, and works
// on transposes: tiles of those channels by tokens. The warps share only what they read.
// The backward pass scans the state's gradient from the last chunk to the first:
//
//   dV = (I - Mᵀ)⁻¹ (Pᵀ dY + to_end β K dS'ᵀ)
//   dS = decay of the chunk · dS' + (SCALE from_start dY)ᵀ Q - (from_start dV)ᵀ K
#pragma once
#include "delta_tiles.cuh"

// A chunk's inputs. `values` are v or dy, and then y or dv. Only the forward has `errors`.
struct Stage {
  HeadTile q, k, values, errors;
  Pairs pairs;
  Factors factors;
};

// With two STAGES, one is stored and loaded again while the other is in use.
struct ScanShared {
  Stage stages[STAGES];
};

using State = Tile[HEAD_TILES];

// A head is divided among `parts` blocks, so that few heads still fill the GPU. In each, only the
// first warps scan, and the others just help to copy.
struct Part {
  i64 head;  // counted over all rows
  int warps, first;

  DEVICE Part(int parts)
      : head(blockIdx.x / parts), warps(WARPS / parts), first(blockIdx.x % parts * warps) {}

  DEVICE bool scans() const { return warp_index() < warps; }
  DEVICE bool copies_values() const { return u32(HeadTile::own_channel() / TILE - first) < warps; }
  DEVICE int value_tile() const { return first + warp_index(); }
};

DEVICE Tile of_tokens(const float* factors, int t) { return along_columns(factors + TILE * t); }

// totals += the state's products with each token's q or k.
DEVICE void probe(Tile (&totals)[TILES], const State& state, const HeadTile& x) {
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) {
#pragma unroll
    for (int t = 0; t < TILES; ++t) mma(totals[t], rounded(state[c]), x.right<TRANS>(t, c));
  }
}

// state += the outer products of tile t's `values` with its q or k.
DEVICE void write_state(State& state, Tile values, const HeadTile& x, int t) {
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) mma(state[c], rounded(values), x.right(t, c));
}

DEVICE void fade(State& state, const Factors& factors) {
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) state[c] *= factors.from_start[CHUNK - 1];
}

// Multiplies x by (I - M)⁻¹, or BACKWARD by its transpose, by substitution in tiles.
template <bool BACKWARD>
DEVICE void solve(Tile (&x)[TILES], const Pairs& pairs) {
#pragma unroll
  for (int i = 0; i < TILES; ++i) {
    int known = BACKWARD ? TILES - 1 - i : i;
    Tile solved{};
    mma(solved, rounded(x[known]), pairs.right<!BACKWARD>(0, m_tile(known, known)));
    x[known] = solved;
#pragma unroll
    for (int j = i + 1; j < TILES; ++j) {
      int next = BACKWARD ? TILES - 1 - j : j;
      int tile = BACKWARD ? m_tile(known, next) : m_tile(next, known);
      mma(x[next], rounded(solved), pairs.right<!BACKWARD>(0, tile));
    }
  }
}

// The tensors that both directions read. `initial` (null for zeros) and `final` are optional.
struct ScanTensors {
  const real *q, *k, *values, *pairs;
  const float *factors, *initial;
  float* final;
};

// For each chunk, saves the state that it gets, and calls advance(state, stage, value tile). The
// block then calls store(stage, chunk). Chunks of the backward are saved by their place in the slice.
template <bool BACKWARD, typename Advance, typename Store>
DEVICE void scan(ScanTensors x, real* saved, Slice slice, Part part, Advance advance, Store store) {
  ScanShared& shared = dynamic_shared<ScanShared>();
  int row = part.head / slice.H, head = part.head % slice.H;
  auto chunk_at = [&](int i) { return Chunk(slice, row, head, BACKWARD ? slice.count - 1 - i : i); };

  // Each thread stores the runs that it then loads anew, so no barrier lies between.
  auto replace = [&](int done, int next) {
    Stage& stage = shared.stages[next % STAGES];
    if (done >= 0 && part.copies_values()) store(stage, chunk_at(done));
    if (next >= slice.count) return;
    Chunk chunk = chunk_at(next);
    stage.q.fill(x.q + chunk.keys(), slice.G * N, chunk.tokens);
    stage.k.fill(x.k + chunk.keys(), slice.G * N, chunk.tokens);
    if (part.copies_values()) stage.values.fill(x.values + chunk.values(), slice.H * N, chunk.tokens);
    stage.pairs.fill(x.pairs + chunk.pairs()), fill(stage.factors, x.factors, chunk);
  };

  replace(-1, 0);
  State state = {};
  i64 own_rows = (part.head * N + TILE * part.value_tile()) * N;
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c)
    if (x.initial && part.scans()) state[c] = read_tile(x.initial + own_rows + TILE * c, N);
  for (int i = 0; i <= slice.count; ++i) {
    if (STAGES == 1 && i > 0) __syncthreads(), replace(i - 1, i);  // the only stage is done
    wait_for_copies();
    __syncthreads();  // this stage has arrived, and the other is done
    if (STAGES == 2) replace(i - 1, i + 1);
    if (i == slice.count || !part.scans()) continue;
    i64 place = BACKWARD ? chunk_at(i).in_slice : chunk_at(i).number;
    Operand* kept = reinterpret_cast<Operand*>(saved) + place * STATE_OPERANDS;
#pragma unroll
    for (int c = 0; c < HEAD_TILES; ++c) kept[in_state(part.value_tile(), c)] = rounded(state[c]);
    advance(state, shared.stages[i % STAGES], part.value_tile());
  }
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c)
    if (x.final && part.scans()) write_tile(x.final + own_rows + TILE * c, N, state[c]);
}
