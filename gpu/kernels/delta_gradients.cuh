// The gradients of q, k, β and the decay, which both scans leave to each chunk by itself.
// See delta_chunk.cuh first.
//
// A decay's gradient sums all that passes its token: from the state or an earlier token, to the next
// state or a token from there on. Each such term has that decay as a factor, and none is a token's
// product with itself. So the gradient of a strong decay is small, and not a difference's noise.
#pragma once
#include "delta_chunk.cuh"

constexpr int WARP_PAIRS = (PAIRS + WARPS - 1) / WARPS;  // the tiles of M and P that a warp takes

// A value head's terms of dβ and dg, which one warp then adds up.
struct GateTerms {
  float from_state[WARPS][CHUNK], to_state[WARPS][CHUNK], through[WARPS];
  float arriving[PAIRS][TILE], leaving[PAIRS][TILE], own[CHUNK];  // `leaving` lacks the factor β
};

struct GradientsShared {
  HeadTile q, k;
  union {
    struct {
      HeadTile dy, dv, w;
    } head;
    Pairs dpairs;  // after the last head: the gradients of K Kᵀ and Q Kᵀ
  };
  Factors factors;
  GateTerms terms;
};

// The warp's 16 channels of dq and dk.
struct KeyGradients {
  Tile dq[TILES] = {}, dk[TILES] = {};
};

DEVICE Tile by_token(const float* factors, int t) {
  return along_rows(PerRow::each([&](int r) { return factors[TILE * t + row_of(2 * r)]; }));
}

DEVICE void write_rows(float* to, PerRow x) {
  if (column_of(0) == 0) to[row_of(0)] = x[0], to[row_of(2)] = x[1];
}

DEVICE void write_column_sums(float* to, Tile x) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    int e = i / 2 * 4 + i % 2;
    float total = x[e] + x[e + 2];
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2)
      total += __shfl_xor_sync(ALL_LANES, total, distance);
    if (row_of(0) == 0) to[column_of(e)] = total;
  }
}

// Adds what passes through the state S and its successor's gradient: this warp's key channels.
DEVICE void add_state_terms(KeyGradients& sums, GradientsShared& s, Operand (&state)[HEAD_TILES],
                            Operand (&dnext)[HEAD_TILES]) {
  int c = warp_index();
  Tile both{};
#pragma unroll
  for (int i = 0; i < HEAD_TILES; ++i) {
    both += widened(state[i]) * widened(dnext[i]);
    state[i] = state[i].t(), dnext[i] = dnext[i].t();
  }
  float through = across_lanes<Sum>(sum(both));
  if (lane_index() == 0) s.terms.through[c] = through;
#pragma unroll
  for (int t = 0; t < TILES; ++t) {
    Tile read{}, probed{}, written{};
#pragma unroll
    for (int i = 0; i < HEAD_TILES; ++i) {
      mma(read, s.head.dy.left(t, i), state[i].t());
      mma(probed, s.head.dv.left(t, i), state[i].t());
      mma(written, s.head.w.left(t, i), dnext[i].t());
    }
    Tile start = by_token(s.factors.from_start, t);
    read *= SCALE * start, probed *= -start, written *= by_token(s.factors.to_end, t);
    sums.dq[t] += read;
    sums.dk[t] += probed + written * by_token(s.factors.beta, t);
    Tile q = widened(s.q.left(t, c)), k = widened(s.k.left(t, c));
    write_rows(s.terms.from_state[c] + TILE * t, reduce_rows<Sum>(q * read + k * probed));
    write_rows(s.terms.to_state[c] + TILE * t, reduce_rows<Sum>(k * written));
  }
}

// Returns this head's gradient of a tile of `products`, which are K Kᵀ or Q Kᵀ.
DEVICE Tile pair_terms(GradientsShared& s, int tile, Tile products) {
  Pairing at(tile);
  Tile beta = along_columns(s.factors.beta + TILE * at.s);
  Tile d = dots(at.is_p ? s.head.dy : s.head.dv, s.head.w, at) * s.factors.decays(at) * at.factor();
  Tile terms = d * products;
  if (at.is_p && at.t == at.s) {
    write_rows(s.terms.own + TILE * at.t, diagonal(terms));
    terms = where([](int row, int column) { return column < row; }, terms);
  }
  write_rows(s.terms.arriving[tile], reduce_rows<Sum>(terms * beta));
  write_column_sums(s.terms.leaving[tile], terms);
  return d * beta;
}

// One warp adds up the terms.
DEVICE void write_gate_gradients(const GateTerms& terms, const Factors& factors, Chunk chunk,
                                 float* dbeta, float* dg) {
  Values<OWN> net{}, written{};  // what arrives at a token less what leaves it for later ones
  float through = 0;
#pragma unroll
  for (int warp = 0; warp < WARPS; ++warp) through += terms.through[warp];
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    int token = OWN * lane_index() + i, t = token / TILE, row = token % TILE;
    float leaving = 0, to_state = 0;
#pragma unroll
    for (int other = 0; other < TILES; ++other) {
      if (other <= t) net[i] += terms.arriving[m_tile(t, other)][row];
      if (other <= t) net[i] += terms.arriving[p_tile(t, other)][row];
      if (other >= t) leaving += terms.leaving[m_tile(other, t)][row];
      if (other >= t) leaving += terms.leaving[p_tile(other, t)][row];
    }
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp)
      net[i] += terms.from_state[warp][token], to_state += terms.to_state[warp][token];
    net[i] -= factors.beta[token] * leaving, written[i] = factors.beta[token] * to_state;
    if (token < chunk.tokens) dbeta[chunk.gate(token)] = leaving + terms.own[token] + to_state;
  }
  float later = other_lanes<true>(sum(net)), earlier = other_lanes<false>(sum(written));
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    float passing = later + earlier + factors.from_start[CHUNK - 1] * through;
#pragma unroll
    for (int j = 0; j < OWN; ++j) passing += j < i ? written[j] : net[j];
    if (OWN * lane_index() + i < chunk.tokens) dg[chunk.gate(OWN * lane_index() + i)] = passing;
  }
}

// Adds what passes through the pairs, once `dpairs` has all heads' sums.
DEVICE void add_pair_terms(KeyGradients& sums, const GradientsShared& s) {
  int c = warp_index();
#pragma unroll
  for (int t = 0; t < TILES; ++t) {
#pragma unroll
    for (int u = 0; u <= t; ++u) {
      mma(sums.dq[t], s.dpairs.left(0, p_tile(t, u)), s.k.right(u, c));
      mma(sums.dk[t], s.dpairs.left(0, m_tile(t, u)), s.k.right(u, c));
      mma(sums.dk[u], s.dpairs.left<TRANS>(0, p_tile(t, u)), s.q.right(t, c));
      mma(sums.dk[u], s.dpairs.left<TRANS>(0, m_tile(t, u)), s.k.right(t, c));
    }
  }
}
