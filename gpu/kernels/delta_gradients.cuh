// The gradients of q, k, β and the decay, which both scans leave to each chunk by itself.
// See delta_chunk.cuh first. A warp takes 16 key channels, and has them as rows, by tokens.
//
// A decay's gradient sums all that passes its token: from the state or an earlier token, to the next
// state or a token from there on. Each such term has that decay as a factor, and none is a token's
// product with itself. So the gradient of a strong decay is small, and not a difference's noise.
#pragma once
#include "delta_chunk.cuh"

// A value head's terms of dβ and dg, by the tile that they come from. One warp then adds them up.
struct GateTerms {
  float from_state[HEAD_TILES][CHUNK], to_state[HEAD_TILES][CHUNK], through[HEAD_TILES];
  float arriving[PAIRS][TILE], leaving[PAIRS][TILE], own[CHUNK];  // `leaving` lacks the factor β
};

DEVICE void write_rows(float* to, PerRow x) {
  if (column_of(0) == 0) to[row_of(0)] = x[0], to[row_of(2)] = x[1];
}

// Twice, a lane gives half of its sums away and takes another's of the half that it keeps.
DEVICE void write_column_sums(float* to, Tile x) {
  auto halve = [](float first, float second, int distance) {
    bool upper = lane_index() & distance;
    return (upper ? second : first) + __shfl_xor_sync(ALL_LANES, upper ? first : second, distance);
  };
  float even = halve(x[0] + x[2], x[4] + x[6], 16), odd = halve(x[1] + x[3], x[5] + x[7], 16);
  float total = halve(even, odd, 8);
  total += __shfl_xor_sync(ALL_LANES, total, 4);
  if (!(lane_index() & 4)) to[column_of(lane_index() / 16 * 4 + lane_index() / 8 % 2)] = total;
}

// Loads key tile c of a chunk's state and of its successor's gradient, as (key, value) operands.
// Returns their dot product.
DEVICE float load_states(Operand (&state)[HEAD_TILES], Operand (&dnext)[HEAD_TILES],
                         const Operand* saved, const Operand* dsaved, int c) {
  Tile both{};
#pragma unroll
  for (int i = 0; i < HEAD_TILES; ++i) state[i] = saved[in_state(i, c)], dnext[i] = dsaved[in_state(i, c)];
#pragma unroll
  for (int i = 0; i < HEAD_TILES; ++i) {
    both += widened(state[i]) * widened(dnext[i]);
    state[i] = state[i].t(), dnext[i] = dnext[i].t();
  }
  return across_lanes<Sum>(sum(both));
}

// What a value head adds to key tile c of dq and dk, in the tokens' tile t.
struct HeadGradients {
  GateTerms& terms;
  const Factors& factors;
  int c;

  // Turns Sᵀ dYᵀ into a term of dq, and Sᵀ dVᵀ into one of dk.
  DEVICE void from_state(Tile& read, Tile& probed, Operand q, Operand k, int t) const {
    Tile start = along_columns(factors.from_start + TILE * t);
    read *= SCALE * start, probed *= -start;
    write_column_sums(terms.from_state[c] + TILE * t, widened(q) * read + widened(k) * probed);
  }

  // dS'ᵀ Wᵀ -> a term of dk.
  DEVICE Tile to_state(Tile written, Operand k, int t) const {
    written *= along_columns(factors.to_end + TILE * t);
    write_column_sums(terms.to_state[c] + TILE * t, widened(k) * written);
    return written * along_columns(factors.beta + TILE * t);
  }

  // A tile of dV Wᵀ or dY Wᵀ -> the gradient of that tile's `products`, which are K Kᵀ or Q Kᵀ.
  DEVICE Tile of_pairs(Tile d, Tile products, Pairing at) const {
    Tile beta = along_columns(factors.beta + TILE * at.s);
    d *= factors.decays(at) * at.factor();
    Tile own = d * products;
    if (at.is_p && at.t == at.s) {
      write_rows(terms.own + TILE * at.t, diagonal(own));
      own = where([](int row, int column) { return column < row; }, own);
    }
    write_rows(terms.arriving[at.tile()], reduce_rows<Sum>(own * beta));
    write_column_sums(terms.leaving[at.tile()], own);
    return d * beta;
  }
};

// Stores key tile c of dq or dk, in the tokens' tile t.
DEVICE void write_keys(real* tensor, Chunk chunk, int c, int t, Tile x) {
  real* corner = tensor + chunk.keys() + TILE * (t * chunk.G * N + c);
  write_tile(corner, chunk.G * N, widened(rounded(x).t()), chunk.tokens - TILE * t);
}

// One warp adds up the terms. `beta` is that of this lane's tokens, and `decay` the whole chunk's.
DEVICE void write_gate_gradients(const GateTerms& terms, Values<OWN> beta, float decay, Chunk chunk,
                                 float* dbeta, float* dg) {
  Values<OWN> net{}, written{};  // what arrives at a token less what leaves it for later ones
  float through = 0;
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) through += terms.through[c];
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
    for (int c = 0; c < HEAD_TILES; ++c)
      net[i] += terms.from_state[c][token], to_state += terms.to_state[c][token];
    net[i] -= beta[i] * leaving, written[i] = beta[i] * to_state;
    if (token < chunk.tokens) dbeta[chunk.gate(token)] = leaving + terms.own[token] + to_state;
  }
  float later = other_lanes<true>(sum(net)), earlier = other_lanes<false>(sum(written));
#pragma unroll
  for (int i = 0; i < OWN; ++i) {
    float passing = later + earlier + decay * through;
#pragma unroll
    for (int j = 0; j < OWN; ++j) passing += j < i ? written[j] : net[j];
    if (OWN * lane_index() + i < chunk.tokens) dg[chunk.gate(OWN * lane_index() + i)] = passing;
  }
}
