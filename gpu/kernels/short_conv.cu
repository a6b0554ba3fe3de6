// What precedes the gated delta rule, fused: a causal convolution of each channel over TAPS tokens
// of its document, SiLU, and an L2 norm of each head of q and of k.
// In oracle/ops these are short_conv.py, swiglu.py and l2_norm.py.
//
//   x, dx (rows, C), where C = 2 keys + the width of v; positions (rows)
//   q, k, dq, dk (rows, keys); v, dv (rows, C - 2 keys)
//   weight (C, TAPS), with the token's own tap last; partial (row blocks, C, TAPS), or null
//
// Grid: the row blocks by as many blocks as a row needs. Block: up to four warps.
#include "row_block.cuh"
#include "slots.cuh"
#include "swiglu.cuh"

constexpr int BATCH = 4;  // rows whose loads are in flight together
constexpr float EPS = 1e-6f;

// Moves each entry one token further back.
DEVICE void push(Vec (&window)[TAPS], Vec newest) {
#pragma unroll
  for (int back = TAPS - 1; back > 0; --back) window[back] = window[back - 1];
  window[0] = newest;
}

// A thread's channels as it walks down its rows. Arrays are indexed by how far back a token lies.
struct Conv {
  Vec taps[TAPS], window[TAPS];
  int part, width, channel;  // within q, k or v
  bool has_norms;            // whether any lane of this warp has q or k

  DEVICE Conv(RowBlock block, const real* x, const float* weight, int keys) {
    int own = block.offset(0);
    part = min(own / keys, 2), width = part < 2 ? keys : block.C - 2 * keys;
    channel = own - part * keys, has_norms = block.channel - CHANNELS * lane_index() < 2 * keys;
    auto all = load<CHANNELS * TAPS>(weight + own * TAPS);
#pragma unroll
    for (int back = 0; back < TAPS; ++back) {
      taps[back] = Vec::each([&](int c) { return all[c * TAPS + TAPS - 1 - back]; });
      i64 row = block.begin - 1 - back;
      window[back] = back == TAPS - 1 || row < 0 ? Vec{} : block.read(x, row);
    }
  }

  template <typename Element>
  DEVICE Element* in(Element* q, Element* k, Element* v, i64 row) const {
    return (part == 0 ? q : part == 1 ? k : v) + row * width + channel;
  }

  // Takes the next token, and returns its SiLU.
  DEVICE Swiglu<CHANNELS> next(Vec x, int position) {
    push(window, x);
    Vec total{};
#pragma unroll
    for (int back = 0; back < TAPS; ++back)
      if (position >= back) total += taps[back] * window[back];
    return {total, Vec{} + 1};
  }

  DEVICE float inverse_length(Vec y) const {
    float squares = head_sum(y * y);
    return part < 2 ? rsqrtf(squares + EPS) : 1;
  }
};

// Calls visit(row, fetch(row)) for each row up to `end`, and fetches several rows ahead.
template <typename Fetch, typename Visit>
DEVICE void walk(i64 begin, i64 end, Fetch fetch, Visit visit) {
  for (i64 first = begin; first < end; first += BATCH) {
    decltype(fetch(first)) batch[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) batch[i] = fetch(min(first + i, end - 1));
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (first + i < end) visit(first + i, batch[i]);
  }
}

struct Token {
  int position;
  Packed<real, CHANNELS> x, dy;
};

extern "C" __global__ void short_conv_forward(
    const real* x, const float* weight, const int* positions,
    real* q, real* k, real* v, int keys, i64 rows, int C, int block_rows) {
  RowBlock block(rows, C, block_rows);
  Conv conv(block, x, weight, keys);
  auto token_at = [&](i64 row) {
    return Token{positions[row], fetch<CHANNELS>(x + block.offset(row))};
  };
  walk(block.begin, block.end, token_at, [&](i64 row, Token token) {
    Vec y = conv.next(unpack(token.x), token.position).y();
    if (conv.has_norms) y *= conv.inverse_length(y);
    if (block.live()) store(conv.in(q, k, v, row), y);
  });
}

// The forward for a decoder's rows, which slots.cuh describes. A row block is one token.
// past (slots, TAPS - 1, C) is x of each sequence's last tokens, and moves on to its row's end.
extern "C" __global__ void short_conv_cached(
    const real* x, const float* weight, const int* positions, const int* slots, real* past,
    real* q, real* k, real* v, int keys, int T, i64 rows, int C, int block_rows) {
  wait_for_earlier_kernels();
  RowBlock block(rows, C, block_rows);
  // Only the block that has read `past` may overwrite it, so a row's first takes all who need it.
  int t = block.begin % T, slot = slots[block.begin - t];
  if (0 < t && t < TAPS - 1) return;
  Conv conv(block, x, weight, keys);
  i64 own = i64(slot) * (TAPS - 1);
#pragma unroll
  for (int back = 0; back < TAPS - 1; ++back)
    if (t == 0) conv.window[back] = slot < 0 ? Vec{} : block.read(past, own + TAPS - 2 - back);
  for (i64 row = block.begin; row < block.begin + (t ? 1 : min(TAPS - 1, T)); ++row) {
    Vec y = conv.next(block.read(x, row), positions[row]).y();
    if (conv.has_norms) y *= conv.inverse_length(y);
    if (block.live()) store(conv.in(q, k, v, row), y);
  }
  if (t > 0 || slot < 0) return;
  int count = real_tokens(slots + block.begin, T);
  for (int i = 0; i < TAPS - 1; ++i) {
    int from = count - (TAPS - 1) + i;
    Vec kept = from < 0 ? block.read(past, own + count + i) : block.read(x, block.begin + from);
    block.write(past, own + i, kept);
  }
}

// A token's dx is whole TAPS - 1 tokens later, so a block walks that far into the next one's rows.
extern "C" __global__ void __launch_bounds__(128, 4) short_conv_backward(
    const real* dq, const real* dk, const real* dv, const real* x, const float* weight,
    const int* positions, real* dx, float* partial, int keys, i64 rows, int C, int block_rows) {
  RowBlock block(rows, C, block_rows);
  Conv conv(block, x, weight, keys);
  Vec pending[TAPS] = {}, dtaps[TAPS] = {};
  auto token_at = [&](i64 row) {
    row = min(row, rows - 1);
    auto dy = fetch<CHANNELS>(conv.in(dq, dk, dv, row));
    return Token{positions[row], fetch<CHANNELS>(x + block.offset(row)), dy};
  };
  walk(block.begin, block.end + TAPS - 1, token_at, [&](i64 row, Token token) {
    int position = row < rows ? token.position : -1;
    Swiglu<CHANNELS> silu = conv.next(unpack(token.x), position);
    Vec y = silu.y(), dy = unpack(token.dy);
    if (conv.has_norms) {
      float scale = conv.inverse_length(y), stretch = head_sum(dy * y) * scale * scale;
      if (conv.part < 2) dy = (dy - y * stretch) * scale;
    }
    Vec dtotal = silu.dgate(dy);
    push(pending, {});
#pragma unroll
    for (int back = 0; back < TAPS; ++back)
      if (position >= back) pending[back] += conv.taps[back] * dtotal;
    if (row - (TAPS - 1) >= block.begin) block.write(dx, row - (TAPS - 1), pending[TAPS - 1]);
    if (!partial || row >= block.end) return;
#pragma unroll
    for (int back = 0; back < TAPS; ++back)
      if (position >= back) dtaps[back] += conv.window[back] * dtotal;
  });
  if (!partial || !block.live()) return;
  auto in_order = [&](int i) { return dtaps[TAPS - 1 - i % TAPS][i / TAPS]; };
  store(partial + block.offset(blockIdx.x) * TAPS, Values<CHANNELS * TAPS>::each(in_order));
}
