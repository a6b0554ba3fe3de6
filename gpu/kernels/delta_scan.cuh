// The sequential part of the gated delta rule: the scan of the state. See delta_chunk.cuh first.
//
// As in wkv_scan.cuh, a warp holds 16 rows of the state (value channels) in registers, and works
// on transposes: tiles of those channels by tokens. The warps share only what they read.
// The backward pass scans the state's gradient from the last chunk to the first:
//
//   dV = (I - Mᵀ)⁻¹ (Pᵀ dY + to_end β K dS'ᵀ)
//   dS = decay of the chunk · dS' + (SCALE from_start dY)ᵀ Q - (from_start dV)ᵀ K
#pragma once
#include "delta_chunk.cuh"

struct Stage {
  HeadTile q, k;
  Pairs pairs;
  Factors factors;
};

// Double-buffered: one stage is loaded while the other is in use.
struct ScanShared {
  Stage stages[2];
};

using State = Tile[HEAD_TILES];
using Columns = Operand[TILES];  // the warp's channels by a chunk's tokens

// A block has some of a head's warps. This is the number of a warp among those of all heads.
DEVICE i64 warp_number() { return i64(blockIdx.x) * (blockDim.x / 32) + warp_index(); }
DEVICE int value_tile() { return warp_number() % HEAD_TILES; }

DEVICE Tile of_tokens(const float* factors, int t) { return along_columns(factors + TILE * t); }

// Stores tile t of the warp's channels in a tensor (B,T,H,N).
DEVICE void write_tokens(real* tensor, Chunk chunk, int t, Operand x) {
  real* corner = tensor + chunk.values() + TILE * (t * chunk.H * N + value_tile());
  write_tile(corner, chunk.H * N, widened(x.t()), chunk.tokens - TILE * t);
}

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

// Calls advance(state, stage, chunk, inputs) for each chunk, and saves the state that it gets.
// `inputs` come from v or dy. `initial` (null for zeros) and `final` are optional.
template <bool BACKWARD, typename F>
DEVICE void scan(const real* q, const real* k, const real* input, const real* pairs,
                 const float* factors, const float* initial, float* final, real* saved,
                 int T, int H, int G, F advance) {
  ScanShared& shared = dynamic_shared<ScanShared>();
  i64 head = warp_number() / HEAD_TILES, own_rows = warp_number() * TILE * N;
  i64 row = head / H;
  int chunks = Chunk::count(T), in_row = head % H;
  auto chunk_at = [&](int i) { return Chunk(row, in_row, BACKWARD ? chunks - 1 - i : i, T, H, G); };

  Columns upcoming;  // not yet transposed, so that nothing waits for them
  auto start_loading = [&](Chunk chunk, Stage& stage) {
    stage.q.fill(q + chunk.keys(), G * N, chunk.tokens);
    stage.k.fill(k + chunk.keys(), G * N, chunk.tokens);
    stage.pairs.fill(pairs + chunk.pairs(), PAIRS * TILE);
    if (warp_index() == 0) stage.factors.fill(((const Factors*)factors)[chunk.number]);
#pragma unroll
    for (int t = 0; t < TILES; ++t) {
      const real* corner = input + chunk.values() + TILE * (t * H * N + value_tile());
      upcoming[t] = read_operand(corner, H * N, chunk.tokens - TILE * t);
    }
  };

  State state;
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c)
    state[c] = initial ? read_tile(initial + own_rows + TILE * c, N) : Tile{};
  start_loading(chunk_at(0), shared.stages[0]);
  for (int i = 0; i < chunks; ++i) {
    Columns inputs;
#pragma unroll
    for (int t = 0; t < TILES; ++t) inputs[t] = upcoming[t].t();
    wait_for_copies();
    __syncthreads();  // this stage has arrived, and the other has been read
    if (i + 1 < chunks) start_loading(chunk_at(i + 1), shared.stages[(i + 1) % 2]);
#pragma unroll
    for (int c = 0; c < HEAD_TILES; ++c)
      reinterpret_cast<Operand*>(saved)[chunk_at(i).state(value_tile(), c)] = rounded(state[c]);
    advance(state, shared.stages[i % 2], chunk_at(i), inputs);
  }
  if (!final) return;
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) write_tile(final + own_rows + TILE * c, N, state[c]);
}
