// The gates of RWKV-7's time mix: from the raw projections to WKV's inputs, and their gradients.
#pragma once
#include "wkv_chunk.cuh"

// The rows of `vectors`, the per-channel parameters. Layer 0 has no V0.
enum Vector { WEIGHT, BIAS, R_K, W0, A0, K_K, K_A, V0, VECTORS };

// Layer 0 has no value residual (no blend with `v_first`), so there the last two are null.
struct Projections {
  const real *r, *k, *w, *a, *v, *v_first, *v_gate;
};

// The block's head's part of `vectors`. Layer 0's V0 is -∞, so that it blends nothing in.
struct HeadVectors {
  Packed<float, 4> rows[VECTORS][N / 4];

  DEVICE Fragment operator[](Vector i) const {
    PerChannel x = unpack(rows[i][own_channel() / 4]);
    return each_token([&](int) { return x; });
  }
};

// A block barrier must follow.
DEVICE const HeadVectors& load_vectors(Piece piece, const float* vectors, bool blends) {
  __shared__ HeadVectors head;
  static_assert(sizeof head == WARPGROUP * 16);
  int i = own_thread() / 16;
  PerChannel x = PerChannel{} - infinity();
  if (i < V0 + blends) x = load<4>(vectors + i * piece.C + piece.channel + own_channel());
  if (piece.group == 0) store(&head.rows[i][own_channel() / 4].pairs[0].first, x);
  return head;
}

// The gates' inputs, in one struct so that all their loads are in flight together.
struct Raw {
  Stored r, k, w, a, v, v_first, v_gate;
};

DEVICE Raw fetch_raw(Chunk chunk, Projections x) {
  bool blends = x.v_first;
  return {chunk.fetch(x.r), chunk.fetch(x.k), chunk.fetch(x.w), chunk.fetch(x.a),
          chunk.fetch(x.v), chunk.fetch(x.v_first, blends), chunk.fetch(x.v_gate, blends)};
}

// ---- The decay

constexpr float MIN_LOG_DECAY = -0.60653066f;  // -exp(-1/2)

DEVICE Fragment log_decay(const Raw& raw, const HeadVectors& p) {
  return MIN_LOG_DECAY * sigmoid(p[W0] + raw.w.get());
}

DEVICE Fragment log_decay_slope(const Raw& raw, const HeadVectors& p) {
  return map(p[W0] + raw.w.get(), [](float u) {
    float small = __expf(-fabsf(u));
    return __fdividef(MIN_LOG_DECAY * small, (1 + small) * (1 + small));
  });
}

// ---- The value

struct Blend {
  Fragment change, share, v;

  DEVICE Blend(const Raw& raw, const HeadVectors& p) : change(raw.v_first.get() - raw.v.get()) {
    share = sigmoid(p[V0] + raw.v_gate.get());
    v = raw.v.get() + change * share;
  }
};

// ---- The keys

constexpr float NORM_EPS = 1e-12f;

struct Keys {
  Fragment rate, k, square, inverse_length, erase_key;

  DEVICE Keys(const Raw& raw, const HeadVectors& p) : rate(sigmoid(p[A0] + raw.a.get())) {
    k = raw.k.get() * (1 + (rate - 1) * p[K_A]);
    Fragment scaled_key = raw.k.get() * p[K_K];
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

DEVICE Inputs gated(const Raw& raw, const HeadVectors& p) {
  Keys keys(raw, p);
  Fragment a = -keys.erase_key, b = keys.erase_key * keys.rate;
  return {raw.r.get(), log_decay(raw, p), keys.k, Blend(raw, p).v, a, b};
}
