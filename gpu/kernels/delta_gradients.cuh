// The gradients of q, k, β and the decay, which both scans leave to each chunk by itself.
// See delta_chunk.cuh first. A warp takes 16 key channels, and has them as rows, by tokens.
//
// A decay's gradient sums all that passes its token: from the state or an earlier token, to the
// next state or a token from there on. Each such term has that decay as a factor, and none is a
// token's product with itself. So a strong decay's gradient is small, and not a difference's noise.
#pragma once
#include "delta_scan.cuh"

// A value head's terms of dβ and dg, by the tile that they come from. One warp then adds them up.
struct alignas(16) GateTerms {
  float read[HEAD_TILES][CHUNK], probed[HEAD_TILES][CHUNK], written[HEAD_TILES][CHUNK];
  float arriving[2][TILES][CHUNK], leaving[2][TILES][CHUNK];  // in M, in P. `leaving` lacks β.
  float own[CHUNK], through[HEAD_TILES];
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

// The dot product of a key tile of the chunk's state with that of its successor's gradient.
DEVICE float dot(const Operand (&state)[HEAD_TILES], const Operand (&dnext)[HEAD_TILES]) {
  Tile products{};
#pragma unroll
  for (int i = 0; i < HEAD_TILES; ++i) mma(products, state[i], dnext[i].t());
  auto on_diagonal = [](int row, int column) { return row == column; };
  return across_lanes<Sum>(sum(where(on_diagonal, products)));
}

// What a value head adds to key tile c of dq and dk, in the tokens' tile t.
struct HeadGradients {
  GateTerms& terms;
  const Factors& factors;
  int c;

  // Sᵀ dYᵀ -> a term of dq.
  DEVICE Tile read(Tile x, Operand q, int t) const {
    return summed(terms.read[c], x * (SCALE * of_tokens(factors.from_start, t)), q, t);
  }

  // Sᵀ dVᵀ -> a term of dk.
  DEVICE Tile probed(Tile x, Operand k, int t) const {
    return summed(terms.probed[c], x * -of_tokens(factors.from_start, t), k, t);
  }

  // dS'ᵀ Wᵀ -> a term of dk.
  DEVICE Tile written(Tile x, Operand k, int t) const {
    x = summed(terms.written[c], x * of_tokens(factors.to_end, t), k, t);
    return x * of_tokens(factors.beta, t);
  }

  // A tile of dV Wᵀ or dY Wᵀ -> the gradient of that tile's `products`, which are K Kᵀ or Q Kᵀ.
  DEVICE Tile of_pairs(Tile d, Tile products, Pairing at) const {
    Tile beta = of_tokens(factors.beta, at.s);
    d *= factors.decays(at) * at.factor();
    Tile each = d * products;
    bool has_own = at.is_p && at.t == at.s;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      bool is_own = e / 2 % 3 == 0 && has_own && row_of(e) == column_of(e);
      if (is_own) terms.own[TILE * at.t + row_of(e)] = each[e], each[e] = 0;
    }
    write_rows(terms.arriving[at.is_p][at.s] + TILE * at.t, reduce_rows<Sum>(each * beta));
    write_column_sums(terms.leaving[at.is_p][at.t] + TILE * at.s, each);
    return d * beta;
  }

 private:
  static DEVICE Tile summed(float* sums, Tile gradient, Operand of, int t) {
    write_column_sums(sums + TILE * t, widened(of) * gradient);
    return gradient;
  }
};

// One warp adds up the terms, for OWN tokens in each lane.
struct GateSums {
  Values<OWN> arriving{}, leaving{}, written{}, own;
  float through = 0;

  DEVICE GateSums(const GateTerms& terms) {
    int first = OWN * lane_index(), t = first / TILE;
    auto of = [&](const float* tokens) { return load<OWN>(tokens + first); };
    own = of(terms.own);
#pragma unroll 2
    for (int u = 0; u < TILES; ++u) {
      if (u <= t) arriving += of(terms.arriving[0][u]) + of(terms.arriving[1][u]);
      if (u >= t) leaving += of(terms.leaving[0][u]) + of(terms.leaving[1][u]);
    }
#pragma unroll 2
    for (int c = 0; c < HEAD_TILES; ++c) {
      arriving += of(terms.read[c]) + of(terms.probed[c]);
      written += of(terms.written[c]), through += terms.through[c];
    }
  }

  // `beta` is that of this lane's tokens, and `decay` the whole chunk's.
  DEVICE void write(Values<OWN> beta, float decay, Chunk chunk, float* dbeta, float* dg) const {
    Values<OWN> net = arriving - beta * leaving, to_state = beta * written;
    float later = other_lanes<true>(sum(net)), earlier = other_lanes<false>(sum(to_state));
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      float passing = later + earlier + decay * through;
#pragma unroll
      for (int j = 0; j < OWN; ++j) passing += j < i ? to_state[j] : net[j];
      int t = OWN * lane_index() + i;
      if (t >= chunk.tokens) break;
      dg[chunk.gate(t)] = passing, dbeta[chunk.gate(t)] = leaving[i] + own[i] + written[i];
    }
  }
};

// Stores key tile c of dq or dk.
DEVICE void store_keys(Transposer& out, real* tensor, Chunk chunk, int c, const Tokens& x) {
  out.store(tensor + chunk.keys() + TILE * c, chunk.G * N, chunk.tokens, x);
}
