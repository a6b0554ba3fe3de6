// RWKV-7's time mix between its matmuls, fused into one pass: the gates, WKV and the readout.
//
//   out = (group_norm(y) + (r · k · r_k) v) g,  head by head
//
// In oracle/ these are rwkv/gates.py, ops/value_blend.py, ops/wkv.py and rwkv/readout.py.
//
// Tensors are (B,T,H,N) unless wkv.cu says otherwise. Grid, block and shared memory are as there.
// vectors (7 or 8, C): see gates.cuh. partial (B spans, 7 or 8, C): each span's gradients of them.
//
// With CARRY, a row has optional states `before` and `after` it; they and their gradients are
// (B,H,N,N). With `learnt`, all rows share one trained initial state, `before` (H,N,N).
#include "gates.cuh"
#include "wkv_gradients.cuh"

constexpr float EPS = 64e-5f;

struct GroupNorm {
  Fragment unit, scale;

  DEVICE explicit GroupNorm(Fragment y) {
    Fragment centred = y - head_mean(y);
    scale = map(head_mean(centred * centred), [](float e) { return rsqrtf(e + EPS); });
    unit = centred * scale;
  }

  DEVICE Fragment backward(Fragment dunit) const {
    return (dunit - head_mean(dunit) - head_mean(dunit * unit) * unit) * scale;
  }
};

// `y` and `saved` are null if no backward follows.
extern "C" __global__ void __launch_bounds__(THREADS, 1) gated_wkv_forward(
    const real* r, const real* raw_k, const real* raw_w, const real* raw_a, const real* raw_v,
    const real* v_first, const real* v_gate, const real* g, const float* vectors,
    const int* positions, const float* before, int learnt, real* out, real* y, real* saved,
    float* after, float* workspace, int* semaphores, int T, int H, int heads, int window,
    int ahead) {
  BlockOrder order{u32(T), u32(H), u32(heads), u32(window), false};
  Span span(order, blockIdx.x);
  Raw raw = fetch_raw(span, {r, raw_k, raw_w, raw_a, raw_v, v_first, v_gate}, vectors);
  Stored gate = span.fetch(g);
  Fragment weight = span.vector(vectors, WEIGHT), bias = span.vector(vectors, BIAS);
  prefetch_ahead(order, ahead, nullptr, r, raw_k, raw_w, raw_a, raw_v, v_first, v_gate, g);
  Documents documents = find_documents(span, positions, CARRY && !learnt);
  Inputs x = gated(raw);
  Fragment bonus = head_sum(x.r * x.k * raw.r_k);

  Handoff handoff{nullptr, nullptr, workspace, semaphores};
  i64 earlier_rows = learnt ? i64(span.head / H) * H * N * N : 0;
  if (CARRY) handoff.initial = before - earlier_rows, handoff.final = after;
  const ForwardShared& s = forward_pass(span, x, documents, handoff, saved);
  Fragment result = s.forward.output.fragment();
  if (y) span.write(y, result);
  span.write(out, (GroupNorm(result).unit * weight + bias + bonus * s.V.fragment()) * gate.get());
}

// Sums a Fragment over the warp's tokens. Each lane gets two of the channels.
DEVICE Values<2> warp_sums(Fragment x) {
  auto both = PerChannel::each([&](int c) {
    return sum(Values<TOKENS>::each([&](int t) { return x[4 * t + c]; }));
  });
  auto half = [&](bool upper) {
    return Values<2>{upper ? both[2] : both[0], upper ? both[3] : both[1]};
  };
  return half(lane_index() >= 16) + other_half(half(lane_index() < 16));
}

// Adds up the warps' sums, reusing the shared memory of the states.
DEVICE void write_partial(float* partial, Span span, const Values<2> (&sums)[VECTORS], int count) {
  auto table = reinterpret_cast<float(*)[VECTORS * N]>(dynamic_shared<BackwardShared>().S);
  static_assert(WARPS * sizeof(*table) <= sizeof(BackwardShared::S));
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

// `dv_later`, which may be null, is the gradient of layer 0's value that later layers have summed.
// A layer with a value residual adds its part and writes dv_first. Layer 0 adds it to draw_v.
extern "C" __global__ void __launch_bounds__(THREADS, 1) gated_wkv_backward(
    const real* dout, const real* dv_later, const real* r, const real* raw_k, const real* raw_w,
    const real* raw_a, const real* raw_v, const real* v_first, const real* v_gate, const real* g,
    const float* vectors, const int* positions, const real* y, const real* saved,
    const float* dafter, int learnt, real* dr, real* draw_k, real* draw_w, real* draw_a,
    real* draw_v, real* dv_first, real* dv_gate, real* dg, float* dbefore, float* partial,
    float* workspace, int* semaphores, int T, int H, int heads, int window, int ahead) {
  BlockOrder order{u32(T), u32(H), u32(heads), u32(window), true};
  Span span(order, blockIdx.x);
  Projections projections{r, raw_k, raw_w, raw_a, raw_v, v_first, v_gate};
  Values<2> sums[VECTORS];

  // Back through the readout.
  start_loading_saved(span, saved);
  Stored result = span.fetch(y), dresult = span.fetch(dout), gate = span.fetch(g), later;
  Raw raw = fetch_raw(span, projections, vectors);
  Fragment weight = span.vector(vectors, WEIGHT), bias = span.vector(vectors, BIAS);
  prefetch_ahead(order, ahead, saved,
                 dout, dv_later, r, raw_k, raw_w, raw_a, raw_v, v_first, v_gate, g, y);
  Documents documents = find_documents(span, positions, CARRY && !learnt);
  GroupNorm norm(result.get());
  Fragment dz = dresult.get() * gate.get(), dy = norm.backward(dz * weight);
  sums[WEIGHT] = warp_sums(dz * norm.unit);
  sums[BIAS] = warp_sums(dz);
  Inputs x = gated(raw);
  Fragment bonus = head_sum(x.r * x.k * raw.r_k), dbonus = head_sum(dz * x.v);
  span.write(dg, dresult.get() * (norm.unit * weight + bias + bonus * x.v));
  Stored dv_bonus = stored(dz * bonus);

  // Back through WKV. The gates are loaded again after it: keeping them takes too many registers.
  auto at_last = [&] {
    raw = fetch_raw(span, projections, vectors), later = span.fetch(dv_later, dv_later);
  };
  Handoff handoff{CARRY ? dafter : nullptr, CARRY ? dbefore : nullptr, workspace, semaphores};
  Gradients d = backward_pass(span, x, dy, documents, handoff, at_last);

  Fragment du = d.log_decay() * log_decay_slope(raw);
  if (CARRY)  // the state's gradient also passes the tokens beyond the row's end
    du = each_token([&](int t) { return span.has(t) ? token_of(du, t) : PerChannel{}; });
  span.write(draw_w, du);
  sums[W0] = warp_sums(du);

  Blend blend(raw);
  Fragment dv = d.v() + dv_bonus.get(), down = dv * (1 - blend.share);
  Fragment dgate = down * blend.share * blend.change;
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
  Fragment key = raw.k.get(), dk = d.k() + dbonus * raw.r_k * raw.r.get(), db = d.b();
  Fragment drate = (db * keys.erase_key + dk * key * raw.k_a) * keys.rate * (1 - keys.rate);
  span.write(draw_a, drate);
  sums[A0] = warp_sums(drate);
  sums[K_A] = warp_sums(dk * key * (keys.rate - 1));
  Fragment dscaled_key = keys.backward(db * keys.rate - d.a());
  span.write(draw_k, dk * (1 + (keys.rate - 1) * raw.k_a) + dscaled_key * raw.k_k);
  sums[K_K] = warp_sums(dscaled_key * key);
  write_partial(partial, span, sums, V0 + raw.blends);
}
