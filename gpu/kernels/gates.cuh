// The gates of RWKV-7's time mix: from the raw projections to WKV's inputs, and their gradients.
#pragma once
#include "wkv_chunk.cuh"

// The rows of `vectors`, the per-channel parameters. Layer 0 has no V0.
enum Vector { WEIGHT, BIAS, R_K, W0, A0, K_K, K_A, V0, VECTORS };

// Layer 0 has no value residual (no blend with `v_first`), so there the last two are null.
struct Projections {
  const real *r, *k, *w, *a, *v, *v_first, *v_gate;
};

// The gates' inputs, in one struct so that all their loads are in flight together.
struct Raw {
  bool blends;
  Stored r, k, w, a, v, v_first, v_gate;
  Fragment r_k, w0, a0, k_k, k_a, v0;
};

DEVICE Raw fetch_raw(Span span, Projections x, const float* vectors) {
  bool blends = x.v_first;
  auto vector = [&](Vector i) { return span.vector(vectors, i); };
  return {blends, span.fetch(x.r), span.fetch(x.k), span.fetch(x.w), span.fetch(x.a),
          span.fetch(x.v), span.fetch(x.v_first, blends), span.fetch(x.v_gate, blends),
          vector(R_K), vector(W0), vector(A0), vector(K_K), vector(K_A), vector(blends ? V0 : K_A)};
}

// ---- The decay

constexpr float MIN_LOG_DECAY = -0.60653066f;  // -exp(-1/2)

DEVICE Fragment log_decay(const Raw& raw) { return MIN_LOG_DECAY * sigmoid(raw.w0 + raw.w.get()); }

DEVICE Fragment log_decay_slope(const Raw& raw) {
  return map(raw.w0 + raw.w.get(), [](float u) {
    float small = __expf(-fabsf(u));
    return __fdividef(MIN_LOG_DECAY * small, (1 + small) * (1 + small));
  });
}

// ---- The value

struct Blend {
  Fragment change, share, v;

  DEVICE explicit Blend(const Raw& raw) : change(raw.v_first.get() - raw.v.get()) {
    Fragment v0 = map(raw.v0, [&](float e) { return raw.blends ? e : -infinity(); });
    share = sigmoid(v0 + raw.v_gate.get());
    v = raw.v.get() + change * share;
  }
};

// ---- The keys

constexpr float NORM_EPS = 1e-12f;

struct Keys {
  Fragment rate, k, square, inverse_length, erase_key;

  DEVICE explicit Keys(const Raw& raw) : rate(sigmoid(raw.a0 + raw.a.get())) {
    k = raw.k.get() * (1 + (rate - 1) * raw.k_a);
    Fragment scaled_key = raw.k.get() * raw.k_k;
    square = head_sum(scaled_key * scaled_key);
    inverse_length = map(square, [](float e) { return rsqrtf(fmaxf(e, NORM_EPS * NORM_EPS)); });
    erase_key = scaled_key * inverse_length;
  }

  // Returns the gradient of `scaled_key`, which is raw.k · k_k.
  DEVICE Fragment backward(Fragment derase_key) const {
    Fragment along = head_sum(derase_key * erase_key);
    along = Fragment::each([&](int e) { return square[e] > NORM_EPS * NORM_EPS ? along[e] : 0; });
    return (derase_key - erase_key * along) * inverse_length;
  }
};

DEVICE Inputs gated(const Raw& raw) {
  Keys keys(raw);
  Fragment a = -keys.erase_key, b = keys.erase_key * keys.rate;
  return {raw.r.get(), log_decay(raw), keys.k, Blend(raw).v, a, b};
}
