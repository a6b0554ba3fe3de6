// RWKV-7's time mix between its matmuls, fused into one pass: the gates, WKV and the readout.
//
//   out = (group_norm(y) + (r · k · r_k) v) g,  head by head
//
// In oracle/ops these are gates.py, value_blend.py, wkv.py and readout.py.
//
// Tensors are (B,T,H,N) unless wkv.cu says otherwise. Grid, block and shared memory are as there,
// but the backward takes a GatedShared, and each kernel has a HeadVectors in static shared memory.
// vectors (7 or 8, C): see gates.cuh. partial (B pieces WARPGROUPS, 7 or 8, C): parts of their
// gradients.
//
// A row has optional states `before` and `after` it; they and their gradients are (B,H,N,N). With
// `learnt`, all rows share one trained initial state, `before` (H,N,N). For `resumes`, see
// `find_documents`.
#include "gates.cuh"
#include "wkv_gradients.cuh"
#include "wkv_pieces.cuh"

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

extern "C" __global__ void __launch_bounds__(THREADS, 1) gated_wkv_forward_summarize(
    const real* raw_k, const real* raw_w, const real* raw_a, const real* raw_v,
    const real* v_first, const real* v_gate, const float* vectors, const int* positions,
    int resumes, float* summaries, int T, int H, int pieces, int length) {
  Piece piece(false, T, H, pieces, length);
  Projections projections{raw_k, raw_k, raw_w, raw_a, raw_v, v_first, v_gate};  // S ignores r
  Prefetcher prefetcher(nullptr, raw_k, raw_w, raw_a, raw_v, v_first, v_gate);
  prefetcher.first(piece);
  const HeadVectors& p = load_vectors(piece, vectors, v_first);
  summarize<false>(piece, positions, resumes, summaries, [&](int step) {
    Raw raw = fetch_raw(Chunk(piece, step), projections);
    prefetcher.after(piece, step);
    return gated(raw, p);
  });
}

// `y` and `saved` are null if no backward follows.
extern "C" __global__ void __launch_bounds__(THREADS, 1) gated_wkv_forward(
    const real* r, const real* raw_k, const real* raw_w, const real* raw_a, const real* raw_v,
    const real* v_first, const real* v_gate, const real* g, const float* vectors,
    const int* positions, const float* before, const float* summaries, int learnt, int resumes,
    real* out, real* y, real* saved, float* after, int T, int H, int pieces, int length) {
  auto& block = dynamic_shared<BlockShared<ForwardShared>>();
  Piece piece(false, T, H, pieces, length);
  Prefetcher prefetcher(nullptr, r, raw_k, raw_w, raw_a, raw_v, v_first, v_gate, g);
  prefetcher.first(piece);
  const HeadVectors& p = load_vectors(piece, vectors, v_first);
  int entry = learnt ? piece.head % H : piece.head;
  begin_piece(block.handoff, piece, pieces, summaries, before, entry);
  piece.each_step([&](int step) {
    Chunk chunk(piece, step);
    Raw raw = fetch_raw(chunk, {r, raw_k, raw_w, raw_a, raw_v, v_first, v_gate});
    Stored gate = chunk.fetch(g);
    prefetcher.after(piece, step);
    Documents documents = find_documents(chunk, positions, resumes);
    Inputs x = gated(raw, p);
    Fragment bonus = head_sum(x.r * x.k * p[R_K]);

    const ForwardShared& s = forward_pass(block, chunk, x, documents, saved);
    Fragment result = s.Y.fragment(), normed = GroupNorm(result).unit * p[WEIGHT] + p[BIAS];
    if (y) chunk.write(y, result);
    chunk.write(out, (normed + bonus * s.V.fragment()) * gate.get());
  });
  end_piece(block.handoff, piece, after);
}

// The piece with the row's first token gets no summary, so `resumes` makes no difference here.
extern "C" __global__ void __launch_bounds__(THREADS, 1) gated_wkv_backward_summarize(
    const real* dout, const real* r, const real* raw_k, const real* raw_w, const real* raw_a,
    const real* g, const float* vectors, const int* positions, const real* y, float* summaries,
    int T, int H, int pieces, int length) {
  Piece piece(true, T, H, pieces, length);
  Projections projections{r, raw_k, raw_w, raw_a, r};  // dS ignores v
  Prefetcher prefetcher(nullptr, dout, r, raw_k, raw_w, raw_a, g, y);
  prefetcher.first(piece);
  const HeadVectors& p = load_vectors(piece, vectors, false);
  summarize<true>(piece, positions, false, summaries, [&](int step) {
    Chunk chunk(piece, step);
    Stored result = chunk.fetch(y), dresult = chunk.fetch(dout), gate = chunk.fetch(g);
    Raw raw = fetch_raw(chunk, projections);
    prefetcher.after(piece, step);
    Inputs x = gated(raw, p);
    x.v = GroupNorm(result.get()).backward(dresult.get() * gate.get() * p[WEIGHT]);
    return x;
  });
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

// Adds up the warps' sums, in the shared memory of S. A thread gets four channels of one vector.
DEVICE PerChannel chunk_sums(BackwardShared& s, Chunk chunk, const Values<2> (&sums)[VECTORS]) {
  auto table = reinterpret_cast<float(*)[VECTORS * N]>(s.S);
  static_assert(HEAD_TILES * sizeof(*table) <= sizeof s.S);
#pragma unroll
  for (int i = 0; i < VECTORS; ++i)
    store(table[own_tile()] + i * N + own_channel() + lane_index() / 16 * 2, sums[i]);
  chunk.sync();  // the table is complete
  PerChannel total = load<4>(table[0] + 4 * own_thread());
#pragma unroll
  for (int warp = 1; warp < HEAD_TILES; ++warp) total += load<4>(table[warp] + 4 * own_thread());
  return total;
}

// Keeps the gates' inputs during WKV's backward pass. A small block has the registers for that.
struct Stash {
  static constexpr bool NEEDED = SPAN * sizeof(real) > 64;
  Stored slots[7][NEEDED ? THREADS : 1];

  DEVICE void put(const Raw& raw) {
    if (!NEEDED) return;
    Stored all[] = {raw.r, raw.k, raw.w, raw.a, raw.v, raw.v_first, raw.v_gate};
#pragma unroll
    for (int i = 0; i < 7; ++i) slots[i][threadIdx.x] = all[i];
  }
  DEVICE Raw get(const Raw& raw) const {
    if (!NEEDED) return raw;
    auto at = [&](int i) { return slots[i][threadIdx.x]; };
    return {at(0), at(1), at(2), at(3), at(4), at(5), at(6)};
  }
};

struct GatedShared : BlockShared<BackwardShared> {
  Stash stash;
};

// `dv_later`, which may be null, is the gradient of layer 0's value that later layers have summed.
// A layer with a value residual adds its part and writes dv_first. Layer 0 adds it to draw_v.
extern "C" __global__ void __launch_bounds__(THREADS, 1) gated_wkv_backward(
    const real* dout, const real* dv_later, const real* r, const real* raw_k, const real* raw_w,
    const real* raw_a, const real* raw_v, const real* v_first, const real* v_gate, const real* g,
    const float* vectors, const int* positions, const real* y, const real* saved,
    const float* dafter, const float* summaries, int resumes, real* dr, real* draw_k, real* draw_w,
    real* draw_a, real* draw_v, real* dv_first, real* dv_gate, real* dg, float* dbefore,
    float* partial, int T, int H, int pieces, int length) {
  auto& block = dynamic_shared<GatedShared>();
  Stash& stash = block.stash;
  Piece piece(true, T, H, pieces, length);
  Projections projections{r, raw_k, raw_w, raw_a, raw_v, v_first, v_gate};
  Prefetcher prefetcher(saved, dout, dv_later, y,
                        r, raw_k, raw_w, raw_a, raw_v, v_first, v_gate, g);
  prefetcher.first(piece);
  bool blends = v_first;
  const HeadVectors& p = load_vectors(piece, vectors, blends);
  begin_piece(block.handoff, piece, pieces, summaries, dafter, piece.head);
  PerChannel dvector{};
  piece.each_step([&](int step) {
    Chunk chunk(piece, step);
    Values<2> sums[VECTORS];

    // Back through the readout.
    Stored result = chunk.fetch(y), dresult = chunk.fetch(dout), gate = chunk.fetch(g);
    Raw raw = fetch_raw(chunk, projections);
    Documents documents = find_documents(chunk, positions, resumes);
    stash.put(raw);
    GroupNorm norm(result.get());
    Fragment dz = dresult.get() * gate.get(), dy = norm.backward(dz * p[WEIGHT]);
    sums[WEIGHT] = warp_sums(dz * norm.unit);
    sums[BIAS] = warp_sums(dz);
    Inputs x = gated(raw, p);
    Fragment bonus = head_sum(x.r * x.k * p[R_K]), dbonus = head_sum(dz * x.v);
    chunk.write(dg, dresult.get() * (norm.unit * p[WEIGHT] + p[BIAS] + bonus * x.v));
    Stored dv_bonus = stored(dz * bonus);

    Gradients d = backward_pass(block, chunk, x, dy, documents, saved);
    Stored later = chunk.fetch(dv_later, dv_later);
    prefetcher.after(piece, step);
    raw = stash.get(raw);

    // The state's gradient also passes the tokens beyond the row's end.
    Fragment du = d.log_decay() * log_decay_slope(raw, p);
    du = each_token([&](int t) { return chunk.has(t) ? token_of(du, t) : PerChannel{}; });
    chunk.write(draw_w, du);
    sums[W0] = warp_sums(du);

    Blend blend(raw, p);
    Fragment dv = d.v() + dv_bonus.get(), down = dv * (1 - blend.share);
    Fragment dgate = down * blend.share * blend.change;
    sums[V0] = warp_sums(dgate);
    if (blends) {
      chunk.write(draw_v, down);
      chunk.write(dv_first, later.get() + dv * blend.share);
      chunk.write(dv_gate, dgate);
    } else {
      chunk.write(draw_v, later.get() + down);
    }

    Keys keys(raw, p);
    chunk.write(dr, d.r() + dbonus * p[R_K] * keys.k);
    sums[R_K] = warp_sums(dbonus * raw.r.get() * keys.k);
    Fragment key = raw.k.get(), dk = d.k() + dbonus * p[R_K] * raw.r.get(), db = d.b();
    Fragment drate = (db * keys.erase_key + dk * key * p[K_A]) * keys.rate * (1 - keys.rate);
    chunk.write(draw_a, drate);
    sums[A0] = warp_sums(drate);
    sums[K_A] = warp_sums(dk * key * (keys.rate - 1));
    Fragment dscaled_key = keys.backward(db * keys.rate - d.a());
    chunk.write(draw_k, dk * (1 + (keys.rate - 1) * p[K_A]) + dscaled_key * p[K_K]);
    sums[K_K] = warp_sums(dscaled_key * key);
    dvector += chunk_sums(d.s, chunk, sums);
  });
  end_piece(block.handoff, piece, dbefore);
  i64 part = (i64(piece.row) * pieces + piece.index) * WARPGROUPS + piece.group;
  int count = V0 + blends, vector = own_thread() / 16;
  if (vector < count)
    store(partial + (part * count + vector) * piece.C + piece.channel + own_channel(), dvector);
}
