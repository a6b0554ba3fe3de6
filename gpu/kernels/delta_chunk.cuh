// The chunkwise form of the gated delta rule: CHUNK tokens of one head, as rows, by matmuls.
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
#include "saved_tile.cuh"

constexpr int CHUNK = FAST ? 64 : 32, TILES = CHUNK / TILE;
constexpr float SCALE = N == 32 ? 0.17677670f : N == 64 ? 0.125f : 0.08838835f;
static_assert(SCALE * SCALE * N > 0.999999f && SCALE * SCALE * N < 1.000001f);
constexpr float FORGOTTEN = -1000;  // a log-decay that leaves exactly nothing

// ---- The pairs are the lower tiles of M, and then those of P. M's diagonal ones hold (I - M)⁻¹.

constexpr int LOWER = TILES * (TILES + 1) / 2, PAIRS = 2 * LOWER;
using Pairs = SavedTile[PAIRS];

DEVICE int m_tile(int t, int s) { return t * (t + 1) / 2 + s; }
DEVICE int p_tile(int t, int s) { return LOWER + m_tile(t, s); }

// The place of a pair's tile.
struct Pairing {
  bool is_p;
  int t = 0, s;

  DEVICE Pairing(bool is_p, int t, int s) : is_p(is_p), t(t), s(s) {}
  DEVICE Pairing(int tile) : is_p(tile >= LOWER), s(tile % LOWER) {
    while (s > t) s -= ++t;
  }

  DEVICE int tile() const { return is_p ? p_tile(t, s) : m_tile(t, s); }
  DEVICE float factor() const { return is_p ? SCALE : -1; }
};

DEVICE Tile of_tokens(const float* factors, int t) { return along_columns(factors + TILE * t); }

// Each token's β and decays. The running sum of the log-decay is `high` + `low`: in one float, a
// few strong decays would cost the differences between all later tokens their precision.
struct alignas(16) Factors {
  float beta[CHUNK], high[CHUNK], low[CHUNK], from_start[CHUNK], to_end[CHUNK];

  // A tile of D under the pair's mask.
  DEVICE Tile decays(Pairing at) const {
    auto between = [&](const float* sums) {
      Tile later = Tile::each([&](int e) { return sums[TILE * at.t + row_of(e)]; });
      return later - of_tokens(sums, at.s);
    };
    Tile logs = between(high) + between(low);
    int reach = TILE * (at.t - at.s) + at.is_p;
    return Tile::each([&](int e) {
      return __expf(column_of(e) - row_of(e) < reach ? logs[e] : FORGOTTEN);
    });
  }
};

// ---- Global memory

// A launch's sizes. It takes `count` chunks of each row, from chunk `first` on: a slice.
struct Slice {
  int T, H, G, first, count;
};

// A chunk of one value head.
struct Chunk {
  i64 number, in_slice;  // among the chunks of all heads, and among those of the slice
  i64 token;             // its first, counted over all rows
  int row, start, tokens, head, H, G;

  DEVICE Chunk(Slice slice, int row, int head, int index)
      : row(row), start((slice.first + index) * CHUNK), head(head), H(slice.H), G(slice.G) {
    number = (i64(row) * H + head) * ((slice.T + CHUNK - 1) / CHUNK) + slice.first + index;
    in_slice = (i64(row) * H + head) * slice.count + index;
    token = i64(row) * slice.T + start, tokens = min(CHUNK, slice.T - start);
  }

  // Job `job` is a chunk of one key head. This is that of the value head `member` of its group.
  static DEVICE Chunk of_job(Slice slice, u32 job, int member) {
    u32 place = job / slice.G, head = job % slice.G * (slice.H / slice.G) + member;
    return {slice, int(place / slice.count), int(head), int(place % slice.count)};
  }

  DEVICE int key_head() const { return head / (H / G); }

  // Its offsets in a tensor (B,T,G,N), in one (B,T,H,N), and a token's in one (B,T,H).
  DEVICE i64 keys() const { return (token * G + key_head()) * N; }
  DEVICE i64 values() const { return (token * H + head) * N; }
  DEVICE i64 gate(int t) const { return (token + t) * H + head; }

  // Its own among the T that a tensor has for all chunks, or for those of the slice.
  template <typename T, typename Element>
  DEVICE T& among_all(Element* tensor) const { return reinterpret_cast<T*>(tensor)[number]; }
  template <typename T, typename Element>
  DEVICE T& among_slice(Element* tensor) const { return reinterpret_cast<T*>(tensor)[in_slice]; }
};

using SavedState = SavedTile[HEAD_TILES][HEAD_TILES];  // by value tile and key tile

// A warp scans a chunk's tokens with OWN neighbours to a lane.
constexpr int OWN = CHUNK / 32;

// The sum of x over the lanes before this one, or over those AFTER it, in its group of LANES.
template <bool AFTER, int LANES = 32, typename Number>
DEVICE Number other_lanes(Number x) {
  Number others = 0;
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) {
    Number theirs = __shfl_xor_sync(ALL_LANES, x, distance);
    if (bool(lane_index() & distance) != AFTER) others += theirs;
    x += theirs;
  }
  return others;
}
