// All that the time-mix does between its products, in one pass: the gates, WKV and the readout.
//
//   out = (group_norm(y) + (r · k · r_k) v) g,  head by head
//
// In oracle/ these are rwkv/gates.py, ops/value_blend.py, ops/wkv.py and rwkv/readout.py.
//
// Every tensor is (B,T,H,N), but for those that wkv.cu describes. The launches are as there too.
// vectors (7 or 8, C): see gates.cuh. partial (B spans, 7 or 8, C): each span's gradients of them.
//
// With SEAM, the optional states `before` and `after` a row and their gradients are (B,H,N,N).
// If it is `learnt`, all rows share one `before` (H,N,N).
#include "gates.cuh"
#include "wkv_gradients.cuh"

constexpr float EPS = 64e-5f;

struct GroupNorm {
  Patch unit, scale;

  DEVICE explicit GroupNorm(Patch y) {
    Patch centred = y - head_mean(y);
    scale = map(head_mean(centred * centred), [](float e) { return rsqrtf(e + EPS); });
    unit = centred * scale;
  }

  DEVICE Patch backward(Patch dunit) const {
    return (dunit - head_mean(dunit) - head_mean(dunit * unit) * unit) * scale;
  }
};

// `y` and `trace` are null if no backward follows.
extern "C" __global__ void __launch_bounds__(THREADS, 1) gated_wkv_forward(
    const real* r, const real* raw_k, const real* raw_w, const real* raw_a, const real* raw_v,
    const real* v_first, const real* v_gate, const real* g, const float* vectors,
    const int* positions, const float* before, int learnt, real* out, real* y, real* trace,
    float* after, float* batons, int* turns, int T, int H, int heads, int window, int ahead) {
  Order order{u32(T), u32(H), u32(heads), u32(window), false};
  Span span(order, blockIdx.x);
  Raw raw = fetch_raw(span, {r, raw_k, raw_w, raw_a, raw_v, v_first, v_gate}, vectors);
  Stored gate = span.fetch(g);
  Patch weight = span.vector(vectors, WEIGHT), bias = span.vector(vectors, BIAS);
  prefetch_ahead(order, ahead, nullptr, r, raw_k, raw_w, raw_a, raw_v, v_first, v_gate, g);
  Documents documents = find_documents(span, positions, SEAM && !learnt);
  Inputs x = gated(raw);
  Patch bonus = head_sum(x.r * x.k * raw.r_k);

  Relay relay{nullptr, nullptr, batons, turns};
  i64 earlier_rows = learnt ? i64(span.head / H) * H * N * N : 0;
  if (SEAM) relay.initial = before - earlier_rows, relay.final = after;
  const Wound& s = forward_pass(span, x, documents, relay, trace);
  Patch result = s.forward.output.patch();
  if (y) span.write(y, result);
  span.write(out, (GroupNorm(result).unit * weight + bias + bonus * s.V.patch()) * gate.get());
}

// Two of a Patch's channels, summed over the warp's tokens.
DEVICE Values<2> warp_sums(Patch x) {
  auto both = PerChannel::each([&](int c) {
    return sum(Values<TOKENS>::each([&](int t) { return x[4 * t + c]; }));
  });
  auto half = [&](bool upper) {
    return Values<2>{upper ? both[2] : both[0], upper ? both[3] : both[1]};
  };
  return half(lane_index() >= 16) + other_half(half(lane_index() < 16));
}

// Adds up the warps' sums, where the states were.
DEVICE void write_partial(float* partial, Span span, const Values<2> (&sums)[VECTORS], int count) {
  auto table = reinterpret_cast<float(*)[VECTORS * N]>(dynamic_shared<Unwound>().S);
  static_assert(WARPS * sizeof(*table) <= sizeof(Unwound::S));
#pragma unroll
  for (int i = 0; i < VECTORS; ++i)
    store(table[warp_index()] + i * N + own_channel() + lane_index() / 16 * 2, sums[i]);
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < count * N; i += THREADS) {
    float total = sum(Values<WARPS>::each([&](int warp) { return table[warp][i]; }));
    partial[(span.number * count + i / N) * span.C + span.channel + i % N] = total;
  }
}

// `dv_later`, which may be null, is what later blocks have gathered for the first block's value.
// A block that blends adds its part and writes dv_first. Block 0 adds it to draw_v.
extern "C" __global__ void __launch_bounds__(THREADS, 1) gated_wkv_backward(
    const real* dout, const real* dv_later, const real* r, const real* raw_k, const real* raw_w,
    const real* raw_a, const real* raw_v, const real* v_first, const real* v_gate, const real* g,
    const float* vectors, const int* positions, const real* y, const real* trace,
    const float* dafter, int learnt, real* dr, real* draw_k, real* draw_w, real* draw_a,
    real* draw_v, real* dv_first, real* dv_gate, real* dg, float* dbefore, float* partial,
    float* batons, int* turns, int T, int H, int heads, int window, int ahead) {
  Order order{u32(T), u32(H), u32(heads), u32(window), true};
  Span span(order, blockIdx.x);
  Projections projections{r, raw_k, raw_w, raw_a, raw_v, v_first, v_gate};
  Values<2> sums[VECTORS];

  // Back through the readout.
  start_reading_trace(span, trace);
  Stored result = span.fetch(y), dresult = span.fetch(dout), gate = span.fetch(g), later;
  Raw raw = fetch_raw(span, projections, vectors);
  Patch weight = span.vector(vectors, WEIGHT), bias = span.vector(vectors, BIAS);
  prefetch_ahead(order, ahead, trace,
                 dout, dv_later, r, raw_k, raw_w, raw_a, raw_v, v_first, v_gate, g, y);
  Documents documents = find_documents(span, positions, SEAM && !learnt);
  GroupNorm norm(result.get());
  Patch dz = dresult.get() * gate.get(), dy = norm.backward(dz * weight);
  sums[WEIGHT] = warp_sums(dz * norm.unit);
  sums[BIAS] = warp_sums(dz);
  Inputs x = gated(raw);
  Patch bonus = head_sum(x.r * x.k * raw.r_k), dbonus = head_sum(dz * x.v);
  span.write(dg, dresult.get() * (norm.unit * weight + bias + bonus * x.v));
  Stored dv_bonus = stored(dz * bonus);

  // Back through WKV. The gates are read again after it: to keep them takes too many registers.
  auto at_last = [&] {
    raw = fetch_raw(span, projections, vectors), later = span.fetch(dv_later, dv_later);
  };
  Relay relay{SEAM ? dafter : nullptr, SEAM ? dbefore : nullptr, batons, turns};
  Gradients d = backward_pass(span, x, dy, documents, relay, at_last);

  Patch du = d.log_decay() * log_decay_slope(raw);
  if (SEAM)  // the state's gradient also passes the tokens beyond the row's end
    du = each_token([&](int t) { return span.has(t) ? token_of(du, t) : PerChannel{}; });
  span.write(draw_w, du);
  sums[W0] = warp_sums(du);

  Blend blend(raw);
  Patch dv = d.v() + dv_bonus.get(), down = dv * (1 - blend.share);
  Patch dgate = down * blend.share * blend.change;
  sums[V0] = warp_sums(dgate);
  if (raw.blends) {
    span.write(draw_v, down);
    span.write(dv_first, later.get() + dv * blend.share);
    span.write(dv_gate, dgate);
  } else {
    span.write(draw_v, later.get() + down);
  }

  Keys keys(raw);
  span.write(dr, d.r() + dbonus * raw.r_k * keys.k);
  sums[R_K] = warp_sums(dbonus * raw.r.get() * keys.k);
  Patch key = raw.k.get(), dk = d.k() + dbonus * raw.r_k * raw.r.get(), db = d.b();
  Patch drate = (db * keys.erase_key + dk * key * raw.k_a) * keys.rate * (1 - keys.rate);
  span.write(draw_a, drate);
  sums[A0] = warp_sums(drate);
  sums[K_A] = warp_sums(dk * key * (keys.rate - 1));
  Patch dscaled_key = keys.backward(db * keys.rate - d.a());
  span.write(draw_k, dk * (1 + (keys.rate - 1) * raw.k_a) + dscaled_key * raw.k_k);
  sums[K_K] = warp_sums(dscaled_key * key);
  write_partial(partial, span, sums, V0 + raw.blends);
}
