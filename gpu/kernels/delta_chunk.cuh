// The chunkwise form of the gated delta rule: CHUNK tokens of one head, as matmuls. Tokens are rows.
//
// Let D[t,s] be the decay from token s to token t, and S the state before the chunk. The errors W
// that the tokens correct (w = v - S k) and the outputs Y then are
//
//   W  = (I - M)⁻¹ (V - from_start K Sᵀ),      M = -before(K Kᵀ D) diag(β)
//   Y  = SCALE from_start Q Sᵀ + P W,          P = SCALE up_to(Q Kᵀ D) diag(β)
//   S' = decay of the chunk · S + (to_end β W)ᵀ K
//
// `before` is the strictly causal mask, and `up_to` includes the diagonal. This is wkv_chunk.cuh's
// form, but for the decay. That has no bound here, so its inverse cannot be absorbed into the keys:
// it multiplies the pairs instead. A document's start is then merely a decay of 0.
#pragma once
#include "padded_tile.cuh"

constexpr int CHUNK = FAST ? 64 : 32, TILES = CHUNK / TILE;
constexpr int WARPS = HEAD_TILES, THREADS = 32 * WARPS;
constexpr float SCALE = N == 32 ? 0.17677670f : N == 64 ? 0.125f : 0.08838835f;
static_assert(SCALE * SCALE * N > 0.999999f && SCALE * SCALE * N < 1.000001f);

// ---- The pairs are the lower tiles of M, and then those of P. M's diagonal ones hold (I - M)⁻¹.

constexpr int LOWER = TILES * (TILES + 1) / 2, PAIRS = 2 * LOWER;

DEVICE int m_tile(int t, int s) { return t * (t + 1) / 2 + s; }
DEVICE int p_tile(int t, int s) { return LOWER + m_tile(t, s); }

// The place of a pair's tile.
struct Pairing {
  bool is_p;
  int t = 0, s;

  DEVICE Pairing(int tile) : is_p(tile >= LOWER), s(tile % LOWER) {
    while (s > t) s -= ++t;
  }

  DEVICE float factor() const { return is_p ? SCALE : -1; }
};

// ---- Shared memory

template <int ROWS, int COLUMNS>
struct SharedTile : PaddedTile<ROWS, COLUMNS> {
  using PaddedTile<ROWS, COLUMNS>::STRIDE;
  using PaddedTile<ROWS, COLUMNS>::data;
  static constexpr int RUN = 16 / sizeof(real);

  // The whole block starts copying. Rows from `rows` on become zero.
  DEVICE void fill(const real* from, int stride, int rows = ROWS) {
    for_own_runs([&](int row, int column) {
      const real* source = from + min(row, rows - 1) * stride + column;
      copy_async(data + row * STRIDE + column, source, row < rows);
    });
  }

  DEVICE void copy_out(real* to) const {
    for_own_runs([&](int row, int column) {
      auto run = fetch<RUN>(data + row * STRIDE + column);
      *reinterpret_cast<decltype(run)*>(to + row * COLUMNS + column) = run;
    });
  }

 private:
  template <typename F>
  static DEVICE void for_own_runs(F f) {
    for (u32 i = RUN * threadIdx.x; i < ROWS * COLUMNS; i += RUN * blockDim.x)
      f(i / COLUMNS, i % COLUMNS);
  }
};

using HeadTile = SharedTile<CHUNK, N>;
using Pairs = SharedTile<TILE, PAIRS * TILE>;

// The products of one tile's rows of a with another's of b.
DEVICE Tile dots(const HeadTile& a, const HeadTile& b, Pairing at) {
  Tile total{};
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) mma(total, a.left(at.t, c), b.right<TRANS>(at.s, c));
  return total;
}

// Each token's β and decays. The running sum of the log-decay is `high` + `low`: in one float, a
// few strong decays would cost the differences between all later tokens their precision.
struct alignas(16) Factors {
  float beta[CHUNK], high[CHUNK], low[CHUNK], from_start[CHUNK], to_end[CHUNK];

  // One warp starts copying them.
  DEVICE void fill(const Factors& from) {
    for (int i = 16 * lane_index(); i < sizeof(Factors); i += 16 * 32)
      copy_async((char*)this + i, (const char*)&from + i, true);
  }

  // A tile of D under the pair's mask.
  DEVICE Tile decays(Pairing at) const {
    return Tile::each([&](int e) {
      int t = TILE * at.t + row_of(e), s = TILE * at.s + column_of(e);
      return s < t + at.is_p ? __expf((high[t] - high[s]) + (low[t] - low[s])) : 0;
    });
  }
};

// ---- Global memory

// A chunk of one value head.
struct Chunk {
  i64 number, token;  // among all heads' chunks, and of its first token among all rows'
  int tokens, head, H, G;

  DEVICE Chunk(i64 row, int head, int index, int T, int H, int G)
      : number((row * H + head) * count(T) + index),
        token(row * T + index * CHUNK),
        tokens(min(CHUNK, T - index * CHUNK)),
        head(head),
        H(H),
        G(G) {}

  static DEVICE int count(int T) { return (T + CHUNK - 1) / CHUNK; }

  // Its offsets in a tensor (B,T,G,N), in one (B,T,H,N), and a token's in one (B,T,H).
  DEVICE i64 keys() const { return (token * G + head / (H / G)) * N; }
  DEVICE i64 values() const { return (token * H + head) * N; }
  DEVICE i64 gate(int t) const { return (token + t) * H + head; }

  DEVICE i64 pairs() const { return number * PAIRS * TILE * TILE; }

  // This lane's part of a tile of its saved state. Those are kept as the registers hold them.
  DEVICE i64 state(int value, int key) const {
    return ((number * HEAD_TILES + value) * HEAD_TILES + key) * 32 + lane_index();
  }
};

// A warp scans a chunk's tokens with OWN neighbours to a lane.
constexpr int OWN = CHUNK / 32;

// The sum of x over the lanes before this one, or over those AFTER it.
template <bool AFTER, typename Number>
DEVICE Number other_lanes(Number x) {
  Number others = 0;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    Number theirs = __shfl_xor_sync(ALL_LANES, x, distance);
    if (bool(lane_index() & distance) != AFTER) others += theirs;
    x += theirs;
  }
  return others;
}
