// How WKV tiles its (B,T,H,N) tensors. A block takes a span: SPAN tokens of one head.
//
// The span has two layouts. For elementwise work, each thread holds a Fragment of it in registers.
// For matmuls it is a SharedTile, from which warps load 16x16 operands.
#pragma once
#include "padded_tile.cuh"

constexpr int CHUNK = TILE, CHUNKS = SPAN / CHUNK;
constexpr int TOKENS = 2;  // per thread
constexpr int THREADS = SPAN / TOKENS * 16, WARPS = THREADS / 32;

// ---- A fragment is TOKENS tokens by four channels. Half a warp holds all channels of its tokens.

using Fragment = Values<4 * TOKENS>;
using PerChannel = Values<4>;

DEVICE int own_token() { return threadIdx.x / 16 * TOKENS; }
DEVICE int own_chunk() { return own_token() / CHUNK; }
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
struct Stored {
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

  // The whole block copies all rows, which are unpadded in global memory. `fill` is asynchronous.
  DEVICE void fill(const real* from) {
    for_own_runs([&](int padded, int dense) { copy_async(data + padded, from + dense, true); });
  }
  DEVICE void copy_out(real* to) const {
    for_own_runs([&](int padded, int dense) {
      *reinterpret_cast<Run*>(to + dense) = *reinterpret_cast<const Run*>(data + padded);
    });
  }

  DEVICE Fragment fragment() const {
    const real* corner = data + own_token() * STRIDE + own_channel();
    return each_token([&](int t) { return load<4>(corner + t * STRIDE); });
  }
  DEVICE void set_fragment(Fragment x) {
    real* corner = data + own_token() * STRIDE + own_channel();
#pragma unroll
    for (int t = 0; t < TOKENS; ++t) store(corner + t * STRIDE, token_of(x, t));
  }

 private:
  static constexpr int RUN = 16 / sizeof(real);
  using Run = Packed<real, RUN>;

  template <typename F>
  static DEVICE void for_own_runs(F f) {
#pragma unroll
    for (int first = 0; first < ROWS; first += THREADS * RUN / N) {
      int row = first + threadIdx.x / (N / RUN), channel = threadIdx.x % (N / RUN) * RUN;
      f(row * STRIDE + channel, row * N + channel);
    }
  }
};

// ---- Global memory

constexpr int LINE = 128 / sizeof(real);  // elements per cache line

// The order of the blocks: the B H `heads` a `window` at a time, and within a window span by span.
// So a block's predecessor starts well ahead of it, and yet its state is still in the L2 cache.
struct BlockOrder {
  u32 T, H, heads, window;
  bool backward;

  DEVICE u32 steps() const { return (T + SPAN - 1) / SPAN; }
};

struct Span {
  u32 head, step, steps;  // heads count over all rows, and steps in the pass's direction
  int start, tokens, channel, C;
  i64 number, token;  // of this span and of its first token, counted over all rows
  i64 own[TOKENS];    // where this thread's tokens lie

  DEVICE Span(BlockOrder order, u32 block) : steps(order.steps()), C(order.H * N) {
    u32 first = block / (order.window * steps) * order.window, place = block - first * steps;
    u32 width = min(order.window, order.heads - first);
    step = place / width, head = first + place % width;
    u32 row = head / order.H, index = order.backward ? steps - 1 - step : step;
    start = index * SPAN, tokens = min(SPAN, int(order.T) - start), channel = head % order.H * N;
    number = i64(row) * steps + index, token = i64(row) * order.T + start;
#pragma unroll
    for (int t = 0; t < TOKENS; ++t)
      own[t] = (token + own_token() + t) * C + channel + own_channel();
  }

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
#pragma unroll
    for (int t = 0; t < TOKENS; ++t)
      if (has(t)) store(tensor + own[t], token_of(x, t));
  }

  // Row i of per-channel parameters (vectors, C).
  DEVICE Fragment vector(const float* vectors, int i) const {
    PerChannel x = load<4>(vectors + u32(i * C + channel + own_channel()));
    return each_token([&](int) { return x; });
  }

  // Prefetches this span of each tensor that is not null. Each of a token's lanes takes one tensor.
  template <typename... Pointers>
  DEVICE void prefetch_all(Pointers... tensors) const {
    static_assert(sizeof...(tensors) <= 16);
    const real* tensor = nullptr;
    int lane = 0;
    ((tensor = lane++ == threadIdx.x % 16 ? tensors : tensor), ...);
#pragma unroll
    for (int t = 0; t < TOKENS; ++t) {
#pragma unroll
      for (int c = 0; c < N; c += LINE)
        if (tensor && has(t)) prefetch(tensor + own[t] - own_channel() + c);
    }
  }
};
