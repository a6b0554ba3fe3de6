// The gradients of q, k, β and the decay, which both scans leave to each chunk by itself.
// See delta_chunk.cuh first. A warp takes 16 key channels, and has them as rows, by tokens.
//
// A decay's gradient sums all that passes its token: from the state or an earlier token, to the
// next state or a token from there on. Each such term has that decay as a factor. No other term is
// added and taken away again, as the noise of that would count times a log-decay without bound.
#pragma once
#include "delta_scan.cuh"

// A value head's terms of dβ and dg, by the tile that they come from. One warp then adds them up.
struct alignas(16) GateTerms {
  float read[HEAD_TILES][CHUNK], probed[HEAD_TILES][CHUNK], written[HEAD_TILES][CHUNK];
  // Of the pairs, in M and in P: by the token that they arrive at or leave, and by the other's tile.
  float arriving[2][TILES][CHUNK], leaving[2][TILES][CHUNK];  // `leaving` lacks the factor β
  float within[2][CHUNK];                                     // what passes a token in its own tile
  float through[HEAD_TILES];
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

// Column t is the sum of the columns before it.
DEVICE Tile earlier_columns(Tile x) {
  auto pairs = Values<4>::each([&](int q) { return x[2 * q] + x[2 * q + 1]; });
  auto earlier = map(pairs, [](float e) { return other_lanes<false, 4>(e); });
  earlier[2] += across_lanes<Sum, 4>(pairs[0]), earlier[3] += across_lanes<Sum, 4>(pairs[1]);
  return Tile::each([&](int e) { return e % 2 ? earlier[e / 2] + x[e - 1] : earlier[e / 2]; });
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
  // A tile on the diagonal leaves its terms in `own`, for `within`.
  DEVICE Tile of_pairs(Tile d, Tile products, Pairing at, Tile& own) const {
    Tile beta = of_tokens(factors.beta, at.s);
    d *= factors.decays(at) * at.factor();
    Tile each = d * products;
    write_column_sums(terms.leaving[at.is_p][at.t] + TILE * at.s, each);
    each *= beta;
    write_rows(terms.arriving[at.is_p][at.s] + TILE * at.t, reduce_rows<Sum>(each));
    if (at.t == at.s) own = each;
    return d * beta;
  }

  DEVICE void within(Tile own, bool is_p, int t) const {
    auto from_there_on = [](int row, int column) { return row >= column; };
    write_column_sums(terms.within[is_p] + TILE * t, where(from_there_on, earlier_columns(own)));
  }

 private:
  static DEVICE Tile summed(float* sums, Tile gradient, Operand of, int t) {
    write_column_sums(sums + TILE * t, widened(of) * gradient);
    return gradient;
  }
};

// For each of a lane's tokens, the sum of x over those before it, or else FROM_THERE on.
template <bool FROM_THERE, int TOKENS = CHUNK>
DEVICE Values<OWN> other_tokens(Values<OWN> x) {
  float others = other_lanes<FROM_THERE, TOKENS / OWN>(sum(x));
  return Values<OWN>::each([&](int i) {
    return others + sum(Values<OWN>::each([&](int j) { return (j >= i) == FROM_THERE ? x[j] : 0; }));
  });
}

// One warp adds up the terms, for OWN tokens in each lane.
struct GateSums {
  Values<OWN> arriving[TILES];  // from the state, and from the tiles before this one
  Values<OWN> leaving, leaving_tile{}, written{}, within;
  float through = 0;
  int t = OWN * lane_index() / TILE;

  DEVICE GateSums(const GateTerms& terms) {
    auto of = [](const float* tokens) { return load<OWN>(tokens + OWN * lane_index()); };
    within = of(terms.within[0]) + of(terms.within[1]), arriving[0] = {};
#pragma unroll 2
    for (int c = 0; c < HEAD_TILES; ++c) {
      arriving[0] += of(terms.read[c]) + of(terms.probed[c]);
      written += of(terms.written[c]), through += terms.through[c];
    }
#pragma unroll
    for (int u = 1; u < TILES; ++u) {
      arriving[u] = arriving[u - 1];
      if (u <= t) arriving[u] += of(terms.arriving[0][u - 1]) + of(terms.arriving[1][u - 1]);
      else leaving_tile += of(terms.leaving[0][u]) + of(terms.leaving[1][u]);
    }
    leaving = leaving_tile + of(terms.leaving[0][t]) + of(terms.leaving[1][t]);
  }

  // `beta` is that of this lane's tokens, and `decay` the whole chunk's.
  DEVICE void write(Values<OWN> beta, float decay, Chunk chunk, float* dbeta, float* dg) const {
    Values<OWN> passing = decay * through + within + other_tokens<false>(beta * written) +
                          other_tokens<false, TILE>(beta * leaving_tile);
#pragma unroll
    for (int u = 0; u < TILES; ++u) {
      Values<OWN> from_before = other_tokens<true>(arriving[u]);
      if (u == t) passing += from_before;
    }
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      int token = OWN * lane_index() + i;
      if (token >= chunk.tokens) break;
      dg[chunk.gate(token)] = passing[i], dbeta[chunk.gate(token)] = leaving[i] + written[i];
    }
  }
};

// Stores key tile c of dq or dk.
DEVICE void store_keys(Transposer& out, real* tensor, Chunk chunk, int c, const Tokens& x) {
  out.store(tensor + chunk.keys() + TILE * c, chunk.G * N, chunk.tokens, x);
}
