// One chunk of WKV: 16 tokens of one head, as matrix products. Tokens are rows.
//
// Let g be the running sum of the log-decay within the chunk, and absorb it into the keys:
//
//   R = r exp(g)    A = a exp(g of the token before)    B = b exp(-g)    K = k exp(-g)
//
// With S the state before the chunk, and U what each token recalls, the recurrence unrolls to
//
//   U  = (I - before(A Bᵀ))⁻¹ X,  where X = A Sᵀ + before(A Kᵀ) V
//   Y  = R Sᵀ + up_to(R Bᵀ) U + up_to(R Kᵀ) V
//   S' = (S + Uᵀ B + Vᵀ K) diag(exp(g of the last token))
//
// `before` keeps the pairs of a token with earlier ones of its document, and `up_to` adds the
// token itself. The model's w is below -1/2, so exp(-g) stays below 2e4.
#pragma once
#include "tile.cuh"

constexpr int CHUNK = TILE;

// The documents within a chunk.
struct Documents {
  u32 starts;  // bit t: token t begins one. A row's first token does not count.

  DEVICE int of(int token) const { return __popc(starts & ((2u << token) - 1)); }
  DEVICE bool first(int token) const { return of(token) == 0; }            // sees S
  DEVICE bool last(int token) const { return starts >> token >> 1 == 0; }  // reaches S'

  DEVICE Tile before(Tile x) const {
    return where([&](int t, int s) { return s < t && of(s) == of(t); }, x);
  }
  DEVICE Tile up_to(Tile x) const {
    return where([&](int t, int s) { return s <= t && of(s) == of(t); }, x);
  }
};

// Where a chunk lies in the (B,T,H,N) tensors. `head` counts over all rows, up to B H.
struct Chunk {
  i64 token, offset, stride;
  int start, tokens;

  DEVICE Chunk(i64 head, int index, int T, int H)
      : token(head / H * T + index * CHUNK),
        offset((token * H + head % H) * N),
        stride(H * N),
        start(index * CHUNK),
        tokens(min(CHUNK, T - start)) {}

  // Channels 16c to 16c + 15.
  DEVICE Operand read(const real* tensor, int c) const {
    return read_operand(tensor + offset + TILE * c, stride, tokens);
  }
  DEVICE void write(real* tensor, int c, Tile x) const {
    write_tile(tensor + offset + TILE * c, stride, x, tokens);
  }

  DEVICE Documents documents(const int* positions) const {
    int t = lane_index();
    return {__ballot_sync(ALL_LANES, t < tokens && start + t > 0 && positions[token + t] == 0)};
  }
};

struct Keys {
  const real *r, *w, *k, *a, *b;
};

// 16 channels of a chunk's keys, with the decay absorbed.
struct Absorbed {
  Tile log_decay, faded, faded_before, grown;
  Operand R, A, B, K;

  DEVICE Absorbed(Keys keys, Chunk chunk, int c) {
    auto in = [&](const real* tensor) { return widened(chunk.read(tensor, c)); };
    Tile w = in(keys.w), r = in(keys.r), a = in(keys.a), b = in(keys.b), k = in(keys.k);
    log_decay = where([&](int t, int) { return t < chunk.tokens; }, -exp(w));
    Tile g = running_sums(log_decay);
    faded = exp(g), faded_before = exp(g - log_decay), grown = exp(-g);
    R = rounded(r * faded), A = rounded(a * faded_before);
    B = rounded(b * grown), K = rounded(k * grown);
  }
};

// What a pass over the chunks leaves for wkv_key_gradients, in tiles of 16 value channels.
struct Trace {
  Parked state[HEAD_TILES][HEAD_TILES];  // forward S, backward the gradient of S + Uᵀ B + Vᵀ K
  Parked recalled[HEAD_TILES];           // forward Uᵀ, backward dXᵀ
};
