// How WKV divides its (B,T,H,N) tensors. A block takes a span: SPAN tokens of one head.
//
// Its threads see the span in two ways. For elementwise work each holds a Patch of it. For matrix
// products it lies in shared memory as a Sheet, from which warps take tiles.
#pragma once
#include "tile.cuh"

constexpr int CHUNK = TILE, CHUNKS = SPAN / CHUNK;
constexpr int TOKENS = 2;  // of one thread
constexpr int THREADS = SPAN / TOKENS * 16, WARPS = THREADS / 32;

// ---- TOKENS tokens by four channels. Half a warp holds those tokens whole.

using Patch = Values<4 * TOKENS>;
using PerChannel = Values<4>;

DEVICE int own_token() { return threadIdx.x / 16 * TOKENS; }
DEVICE int own_chunk() { return own_token() / CHUNK; }
DEVICE int own_channel() { return threadIdx.x % 16 * 4; }

DEVICE PerChannel token_of(Patch x, int t) {
  return PerChannel::each([&](int c) { return x[4 * t + c]; });
}

// {f(0), f(1), ...}, a token at a time.
template <typename F>
DEVICE Patch each_token(F f) {
  Patch x;
#pragma unroll
  for (int t = 0; t < TOKENS; ++t) {
    PerChannel token = f(t);
#pragma unroll
    for (int c = 0; c < 4; ++c) x[4 * t + c] = token[c];
  }
  return x;
}

// Every channel gets its token's sum over the head.
DEVICE Patch head_sum(Patch x) {
  return each_token([&](int t) {
    float total = across_lanes<Sum, 16>(sum(token_of(x, t)));
    return PerChannel{total, total, total, total};
  });
}

DEVICE Patch head_mean(Patch x) { return head_sum(x) * (1.0f / N); }

// A Patch as it is stored, in half the registers.
struct Stored {
  Packed<real, 4> tokens[TOKENS];

  DEVICE Patch get() const {
    return each_token([&](int t) { return unpack(tokens[t]); });
  }
};

DEVICE Stored stored(Patch x) {
  Stored result;
#pragma unroll
  for (int t = 0; t < TOKENS; ++t) {
    result.tokens[t].pairs[0] = Pair<real>::of(x[4 * t], x[4 * t + 1]);
    result.tokens[t].pairs[1] = Pair<real>::of(x[4 * t + 2], x[4 * t + 3]);
  }
  return result;
}

// What the warp's other half holds.
template <int n>
DEVICE Values<n> other_half(Values<n> x) {
  return map(x, [](float e) { return __shfl_xor_sync(ALL_LANES, e, 16); });
}

// ---- Shared memory

constexpr bool FLIPPED = true;  // the tile's transpose is meant

template <int ROWS>
struct alignas(16) Sheet {
  static constexpr int STRIDE = N + 8;  // the padding spreads a column over the banks
  real data[ROWS * STRIDE];

  // Rows 16r to 16r + 15 by columns 16c to 16c + 15, as a left or a right factor.
  template <bool FLIP = false>
  DEVICE Operand left(int r, int c) const {
    return read_shared<FLIP>(data + TILE * (r * STRIDE + c), STRIDE);
  }
  template <bool FLIP = false>
  DEVICE Transposed right(int r, int c) const {
    return {read_shared<!FLIP, true>(data + TILE * (r * STRIDE + c), STRIDE)};
  }
  template <bool FLIP = false>
  DEVICE void set_tile(int r, int c, Operand x) {
    write_shared<FLIP>(data + TILE * (r * STRIDE + c), STRIDE, x);
  }

  // The whole block copies all rows, which in global memory have no padding. `fill` only starts.
  DEVICE void fill(const real* from) {
    for_own_runs([&](int padded, int dense) { copy_async(data + padded, from + dense, true); });
  }
  DEVICE void drain(real* to) const {
    for_own_runs([&](int padded, int dense) {
      *reinterpret_cast<Run*>(to + dense) = *reinterpret_cast<const Run*>(data + padded);
    });
  }

  DEVICE Patch patch() const {
    const real* corner = data + own_token() * STRIDE + own_channel();
    return each_token([&](int t) { return load<4>(corner + t * STRIDE); });
  }
  DEVICE void set_patch(Patch x) {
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

constexpr int LINE = 128 / sizeof(real);  // of the cache

// Blocks go through the B H `heads` a window at a time, and through a window step by step. So the
// span before a block's own has started well ahead of it, and yet its state is still in the cache.
struct Order {
  u32 T, H, heads, window;
  bool backward;

  DEVICE u32 steps() const { return (T + SPAN - 1) / SPAN; }
};

struct Span {
  u32 head, step, steps;  // heads count over all rows, and steps in the pass's direction
  int start, tokens, channel, C;
  i64 number, token;  // of this span and of its first token, counted over all rows
  i64 own[TOKENS];    // where this thread's tokens lie

  DEVICE Span(Order order, u32 block) : steps(order.steps()), C(order.H * N) {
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

  DEVICE void write(real* tensor, Patch x) const {
#pragma unroll
    for (int t = 0; t < TOKENS; ++t)
      if (has(t)) store(tensor + own[t], token_of(x, t));
  }

  // Row i of per-channel parameters (vectors, C).
  DEVICE Patch vector(const float* vectors, int i) const {
    PerChannel x = load<4>(vectors + u32(i * C + channel + own_channel()));
    return each_token([&](int) { return x; });
  }

  // Asks for this span of each tensor that is not null. Each of a token's lanes takes one.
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
