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
#include "run.cuh"

using State = Tile[HEAD_TILES];
using Tokens = Tile[TILES];

// A chunk's inputs. `values` are v or dy. A `Matrix`, of tokens by channels, has these methods:
//
//   by_tokens(c, t)             its tile of channels c by tokens t
//   probe(totals, state)        totals = the state's products with each of its tokens
//   write(state, values)        state += the outer products of `values` with its tokens
template <typename Matrix>
struct ScanStage {
  Matrix q, k, values;
  Pairs pairs;
  Factors factors;
};

// Stores a warp's channels of a chunk's tokens, in whole runs.
struct Transposer : PaddedTile<CHUNK, TILE> {
  DEVICE void store(real* to, int stride, int tokens, const Tokens& x) {
    __syncwarp();  // the last ones have been read
#pragma unroll
    for (int t = 0; t < TILES; ++t) set_tile<TRANS>(t, 0, rounded(x[t]));
    __syncwarp();  // these have been written
#pragma unroll
    for (int first = 0; first < CHUNK * TILE; first += 32 * RUN) {
      u32 i = first + RUN * lane_index(), t = i / TILE;
      auto run = fetch<RUN>(data + t * STRIDE + i % TILE);
      if (t < tokens) put(to + (t * stride + i % TILE), run);
    }
  }
};

// Multiplies x by (I - M)⁻¹, or BACKWARD by its transpose, by substitution in tiles.
template <bool BACKWARD>
DEVICE void solve(Tokens& x, const Pairs& pairs) {
#pragma unroll
  for (int i = 0; i < TILES; ++i) {
    int known = BACKWARD ? TILES - 1 - i : i;
    Tile solved{};
    mma(solved, rounded(x[known]), pairs[m_tile(known, known)].right<!BACKWARD>());
    x[known] = solved;
#pragma unroll
    for (int j = i + 1; j < TILES; ++j) {
      int next = BACKWARD ? TILES - 1 - j : j;
      int tile = BACKWARD ? m_tile(known, next) : m_tile(next, known);
      mma(x[next], rounded(solved), pairs[tile].right<!BACKWARD>());
    }
  }
}

// A warp's scan of value tile `own` of one head, which is counted over all rows.
struct Scan {
  i64 head;
  int own;
  Transposer& out;
  State state = {};

  // Both take (B,H,N,N), or null.
  DEVICE void begin(const float* initial) {
#pragma unroll
    for (int c = 0; c < HEAD_TILES; ++c)
      if (initial) state[c] = read_tile(initial + corner(c), N);
  }
  DEVICE void end(float* final) const {
#pragma unroll
    for (int c = 0; c < HEAD_TILES; ++c)
      if (final) write_tile(final + corner(c), N, state[c]);
  }

  template <typename Matrix>
  DEVICE void forward(ScanStage<Matrix>& s, Chunk chunk, real* states, real* w, real* y) {
    Tokens errors, outputs, shares;
    save(chunk.among_all<SavedState>(states));
    s.k.probe(errors, state), s.q.probe(outputs, state);
#pragma unroll
    for (int t = 0; t < TILES; ++t) {
      Tile start = of_tokens(s.factors.from_start, t);
      errors[t] = widened(s.values.by_tokens(own, t)) - start * errors[t];
      outputs[t] *= SCALE * start;
    }
    solve<false>(errors, s.pairs);
#pragma unroll
    for (int t = 0; t < TILES; ++t) {
      shares[t] = of_tokens(s.factors.to_end, t) * of_tokens(s.factors.beta, t) * errors[t];
#pragma unroll
      for (int u = 0; u <= t; ++u)
        mma(outputs[t], rounded(errors[u]), s.pairs[p_tile(t, u)].template right<TRANS>());
    }
    out.store(w + chunk.values() + TILE * own, chunk.H * N, chunk.tokens, errors);
    out.store(y + chunk.values() + TILE * own, chunk.H * N, chunk.tokens, outputs);
    fade(s.factors), s.k.write(state, shares);
  }

  // Here `state` is the state's gradient.
  template <typename Matrix>
  DEVICE void backward(ScanStage<Matrix>& s, Chunk chunk, real* dstates, real* dvalues) {
    Tokens derrors, read;
    Operand doutputs[TILES];
    save(chunk.among_slice<SavedState>(dstates));
    s.k.probe(derrors, state);
#pragma unroll
    for (int t = 0; t < TILES; ++t) doutputs[t] = s.values.by_tokens(own, t);
#pragma unroll
    for (int u = 0; u < TILES; ++u) {
      read[u] = SCALE * of_tokens(s.factors.from_start, u) * widened(doutputs[u]);
      derrors[u] *= of_tokens(s.factors.to_end, u) * of_tokens(s.factors.beta, u);
#pragma unroll
      for (int t = u; t < TILES; ++t) mma(derrors[u], doutputs[t], s.pairs[p_tile(t, u)].right());
    }
    solve<true>(derrors, s.pairs);
    out.store(dvalues + chunk.in_slice * CHUNK * N + TILE * own, N, CHUNK, derrors);
#pragma unroll
    for (int t = 0; t < TILES; ++t) derrors[t] *= -of_tokens(s.factors.from_start, t);
    fade(s.factors), s.q.write(state, read), s.k.write(state, derrors);
  }

 private:
  DEVICE i64 corner(int c) const { return (head * N + TILE * own) * N + TILE * c; }

  DEVICE void save(SavedState& to) const {
#pragma unroll
    for (int c = 0; c < HEAD_TILES; ++c) to[own][c].set(rounded(state[c]));
  }

  DEVICE void fade(const Factors& factors) {
#pragma unroll
    for (int c = 0; c < HEAD_TILES; ++c) state[c] *= factors.from_start[CHUNK - 1];
  }
};

// The chunk that the scan of `head` takes i-th.
template <bool BACKWARD>
DEVICE Chunk chunk_at(Slice slice, u32 head, int i) {
  return {slice, int(head / slice.H), int(head % slice.H), BACKWARD ? slice.count - 1 - i : i};
}
