// How WKV divides its (B,T,H,N) tensors. A block takes a piece of one head's row, often all of it.
// Its warpgroups (four warps) take the piece's chunks of 16 tokens in turn, so SPAN tokens are
// under way at a time. Each keeps its own pace, and fills the time in which the others wait.
//
// A chunk has two layouts. For elementwise work, each thread holds a Fragment of it in registers.
// For matmuls it is a SharedTile, from which warps load 16x16 operands.
#pragma once
#include "saved_tile.cuh"

constexpr int CHUNK = TILE;
constexpr int TOKENS = 2;  // per thread
constexpr int WARPGROUP = 32 * HEAD_TILES, WARPGROUPS = SPAN / CHUNK;
constexpr int THREADS = WARPGROUPS * WARPGROUP;
static_assert(WARPGROUP == CHUNK / TOKENS * 16);

DEVICE int own_thread() { return threadIdx.x % WARPGROUP; }
DEVICE int own_tile() { return warp_index() % HEAD_TILES; }  // of a matmul's channels

// ---- A fragment is TOKENS tokens by four channels. Half a warp holds all channels of its tokens.

using Fragment = Values<4 * TOKENS>;
using PerChannel = Values<4>;

DEVICE int own_token() { return own_thread() / 16 * TOKENS; }
DEVICE int own_channel() { return threadIdx.x % 16 * 4; }

DEVICE PerChannel token_of(Fragment x, int t) {
  return PerChannel::each([&](int c) { return x[4 * t + c]; });
}

// {f(0), f(1), ...}, a token at a time.
template <typename F>
DEVICE Fragment each_token(F f) {
  Fragment x;
#pragma unroll
  for (int t = 0; t < TOKENS; ++t) {
    PerChannel token = f(t);
#pragma unroll
    for (int c = 0; c < 4; ++c) x[4 * t + c] = token[c];
  }
  return x;
}

// Every channel gets its token's sum over the head.
DEVICE Fragment head_sum(Fragment x) {
  return each_token([&](int t) {
    float total = across_lanes<Sum, 16>(sum(token_of(x, t)));
    return PerChannel{total, total, total, total};
  });
}

DEVICE Fragment head_mean(Fragment x) { return head_sum(x) * (1.0f / N); }

// A Fragment still packed as `real`: in bfloat16 it takes half the registers.
struct alignas(16) Stored {
  Packed<real, 4> tokens[TOKENS];

  DEVICE Fragment get() const {
    return each_token([&](int t) { return unpack(tokens[t]); });
  }
};

DEVICE Stored stored(Fragment x) {
  Stored result;
#pragma unroll
  for (int t = 0; t < TOKENS; ++t) {
    result.tokens[t].pairs[0] = Pair<real>::of(x[4 * t], x[4 * t + 1]);
    result.tokens[t].pairs[1] = Pair<real>::of(x[4 * t + 2], x[4 * t + 3]);
  }
  return result;
}

// Returns x of the same lane in the other half of the warp.
template <int n>
DEVICE Values<n> other_half(Values<n> x) {
  return map(x, [](float e) { return __shfl_xor_sync(ALL_LANES, e, 16); });
}

// ---- Shared memory

template <int ROWS>
struct SharedTile : PaddedTile<ROWS, N> {
  using PaddedTile<ROWS, N>::STRIDE;
  using PaddedTile<ROWS, N>::data;

  // Of the chunk at row 16r.
  DEVICE Fragment fragment(int r = 0) const {
    const real* corner = data + (CHUNK * r + own_token()) * STRIDE + own_channel();
    return each_token([&](int t) { return load<4>(corner + t * STRIDE); });
  }
  DEVICE void set_fragment(Fragment x) {
    real* corner = data + own_token() * STRIDE + own_channel();
#pragma unroll
    for (int t = 0; t < TOKENS; ++t) store(corner + t * STRIDE, token_of(x, t));
  }
};

using ChunkTile = SharedTile<CHUNK>;

// ---- Global memory

constexpr int LINE = 128 / sizeof(real);  // elements per cache line

// This block's part of a row: the grid has `pieces` for each head, of `length` chunks. Pieces and
// steps count in the pass's direction, and heads over all rows.
struct Piece {
  bool backward;
  int T, C, chunks;        // of a row
  int head, row, channel;  // `channel` is the head's first
  int index, begin, end;   // its number within the row, and its steps: one for each chunk
  // The shuffle tells the compiler that all lanes agree, so that branches need not reconverge.
  u32 warp = __shfl_sync(ALL_LANES, warp_index(), 0);
  int group = warp / HEAD_TILES, tile = warp % HEAD_TILES;

  DEVICE Piece(bool backward, int T, int H, int pieces, int length)
      : backward(backward), T(T), C(H * N), chunks((T - 1) / CHUNK + 1) {
    head = blockIdx.x / pieces, index = blockIdx.x % pieces;
    row = head / H, channel = head % H * N;
    begin = index * length, end = min(begin + length, chunks);
  }

  // Calls f for this warpgroup's steps.
  template <typename F>
  DEVICE void each_step(F f) const {
#pragma unroll 1
    for (int step = begin + group; step < end; step += WARPGROUPS) f(step);
  }
};

struct Chunk {
  int group, tile;    // the warpgroup that takes it, and this warp's `own_tile()`
  bool first, last;   // of its piece
  int start, tokens;  // its first token in the row, and how many the row has from there on
  i64 number, token;  // of this chunk over all heads, and of its first token over all rows
  i64 own[TOKENS];    // where this thread's tokens lie

  DEVICE Chunk(Piece piece, int step) : group(piece.group), tile(piece.tile) {
    first = step == piece.begin, last = step + 1 == piece.end;
    int index = piece.backward ? piece.chunks - 1 - step : step;
    start = index * CHUNK, tokens = piece.T - start;
    number = i64(piece.head) * piece.chunks + index, token = i64(piece.row) * piece.T + start;
#pragma unroll
    for (int t = 0; t < TOKENS; ++t)
      own[t] = token * piece.C + piece.channel + ((own_token() + t) * piece.C + own_channel());
  }

  // A barrier for the chunk's warpgroup.
  DEVICE void sync() const { named_barrier<true>(1 + group, WARPGROUP); }

  DEVICE bool has(int t) const { return own_token() + t < tokens; }

  // Tokens past the row's end read as zero, and so does a tensor that is not `present`.
  DEVICE Stored fetch(const real* tensor, bool present = true) const {
    Stored x{};
#pragma unroll
    for (int t = 0; t < TOKENS; ++t)
      if (present && has(t)) x.tokens[t] = ::fetch<4>(tensor + own[t]);
    return x;
  }

  DEVICE void write(real* tensor, Fragment x) const {
    Stored packed = stored(x);
#pragma unroll
    for (int t = 0; t < TOKENS; ++t)
      if (has(t)) *reinterpret_cast<Packed<real, 4>*>(tensor + own[t]) = packed.tokens[t];
  }
};

// Brings a warpgroup's next chunk into the L2 cache. Each of a token's lanes takes one tensor.
struct Prefetcher {
  const real *saved, *tensor = nullptr;  // any of them may be null

  template <typename... Pointers>
  DEVICE Prefetcher(const real* saved, Pointers... tensors) : saved(saved) {
    static_assert(sizeof...(tensors) <= 16);
    int lane = 0;
    ((tensor = lane++ == threadIdx.x % 16 ? tensors : tensor), ...);
  }

  DEVICE void first(Piece piece) const { at(piece, piece.begin + piece.group); }
  DEVICE void after(Piece piece, int step) const { at(piece, step + WARPGROUPS); }

  DEVICE void at(Piece piece, int step) const {
    if (step >= piece.end) return;
    Chunk next(piece, step);
#pragma unroll
    for (int t = 0; t < TOKENS; ++t) {
#pragma unroll
      for (int c = 0; c < N; c += LINE)
        if (tensor && next.has(t)) prefetch(tensor + next.own[t] - own_channel() + c);
    }
    if (saved && own_thread() * LINE < N * N)
      prefetch(saved + next.number * (N * N) + own_thread() * LINE);
  }
};
