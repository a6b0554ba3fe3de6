// Causal attention within documents, dense or over the blocks that MoBA selected.
//
//   qkv, dqkv (B,T,H + 2 G,N): H query heads, then G of keys and G of values, each of which serves
//     `group` = H / G neighbouring query heads
//   y, dy (B,T,H,N); positions (B,T)
//   selected (B,T,H,top_k): block numbers within the document, or -1; unused if top_k is 0
//   log_total (B,T,H): the log of each softmax's denominator; agreement (B,T,H): dy · y
//
// Grid: B H panels of 64 tokens; B G panels for the keys' gradients. Block: 128 threads, a warp for
// every 16 tokens of the panel. Dynamic shared memory: two Panels.
// Scores exist only as tiles in registers. A pair of panels in which no query sees any key is not
// loaded, and a warp skips the panels that it sees nothing of.
#include "panel.cuh"

constexpr float SCALE = N == 16 ? 0.25f : N == 32 ? 0.17677670f : N == 64 ? 0.125f : 0.08838835f;
static_assert(SCALE * SCALE * N > 0.999999f && SCALE * SCALE * N < 1.000001f);

enum Part { Q, K, V };

// Which heads and panel this block has, and where a token of those heads lies.
struct Place {
  i64 row;
  int head, kv_head, panel, T, H, G;

  // A block of keys starts at the first head of its group. Blocks start in order, so the panels
  // with the most work get the lowest numbers: late queries, and early keys.
  DEVICE Place(Part own, int T, int H, int group) : T(T), H(H), G(H / group) {
    int panels = (T + PANEL - 1) / PANEL, turn = blockIdx.x % panels, heads = own == Q ? H : G;
    panel = PANEL * (own == Q ? panels - 1 - turn : turn);
    head = blockIdx.x / panels % heads * (own == Q ? 1 : group);
    kv_head = head / group;
    row = i64(blockIdx.x / panels / heads) * T;
  }

  DEVICE int stride() const { return (H + 2 * G) * N; }
  DEVICE int warp_start() const { return panel + TILE * warp_index(); }
  DEVICE i64 scalar(int t) const { return (row + t) * H + head; }
  DEVICE i64 vector(int t) const { return scalar(t) * N; }
  DEVICE i64 packed(Part part, int t) const {
    return (row + t) * stride() + (part == Q ? head : H + (part == V) * G + kv_head) * N;
  }

  // This warp's 16 tokens.
  DEVICE Operand read(const real* tensor, int c) const {
    return read_operand(tensor + vector(warp_start()) + TILE * c, H * N, T - warp_start());
  }
  DEVICE Operand read(const real* qkv, Part part, int c) const {
    return read_operand(qkv + packed(part, warp_start()) + TILE * c, stride(), T - warp_start());
  }
  DEVICE void write(real* qkv, Part part, int c, Tile x) const {
    write_tile(qkv + packed(part, warp_start()) + TILE * c, stride(), x, T - warp_start());
  }
};

struct Pattern {
  const int *positions, *selected;
  int chunk, top_k;
};

// The keys that one query sees. A query past the end sees none.
struct Sight {
  const int* blocks = nullptr;
  int count = 0, chunk = 0, document = 0, own_begin = 0, own_end = 0;

  DEVICE Sight(Pattern pattern, Place place, int t) {
    if (t >= place.T) return;
    int position = pattern.positions[place.row + t];
    count = pattern.top_k, chunk = pattern.chunk;
    blocks = pattern.selected + place.scalar(t) * count;
    document = t - position;
    own_begin = count ? t - position % chunk : document;
    own_end = t + 1;
  }

  // Bit i: key `panel + i` is seen.
  DEVICE u64 within(int panel) const {
    auto below = [&](int key) {
      return key <= panel ? 0 : key - panel >= PANEL ? ~0ull : (1ull << (key - panel)) - 1;
    };
    u64 seen = below(own_end) & ~below(own_begin);
    for (int i = 0; i < count; ++i) {
      int begin = document + blocks[i] * chunk;
      if (blocks[i] >= 0) seen |= below(begin + chunk) & ~below(begin);
    }
    return seen;
  }
};

// The backward must get the forward's very bits: in a score of 1e5, the last one moves p by 1%.
// So this product is never fused with the subtraction that follows it.
DEVICE Tile scaled(Tile scores) {
  return map(scores, [](float e) { return __fmul_rn(e, SCALE); });
}

// Scaled scores of this warp's queries with 16 keys of a panel; -inf where a key is not seen.
DEVICE Tile masked_scores(const Operand (&q)[HEAD_TILES], const Panel& keys, int tile,
                          const u64 (&seen)[2]) {
  Tile scores{};
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) mma(scores, q[c], keys.tile(tile, c).t());
  u32 upper = seen[0] >> TILE * tile, lower = seen[1] >> TILE * tile;
  auto visible = [&](int row, int key) { return (row < 8 ? upper : lower) >> key & 1; };
  return where(visible, scaled(scores), -infinity());
}

// Calls visit(keys, values, seen) for each panel of keys that this warp's queries see any of.
template <typename F>
DEVICE void for_seen_panels(const real* qkv, Pattern pattern, Place place, F visit) {
  Panel &keys = dynamic_shared<Panel[2]>()[0], &values = dynamic_shared<Panel[2]>()[1];
  int upper = place.warp_start() + row_of(0);
  Sight sights[2] = {{pattern, place, upper}, {pattern, place, upper + 8}};
  int earliest = place.panel - pattern.positions[place.row + place.panel];
  for (int panel = earliest / PANEL * PANEL; panel <= place.panel; panel += PANEL) {
    u64 seen[2] = {sights[0].within(panel), sights[1].within(panel)};
    bool wanted = seen[0] | seen[1];
    if (!__syncthreads_or(wanted)) continue;  // also: the last panels have been read
    keys.fill(qkv + place.packed(K, panel), place.stride(), place.T - panel);
    values.fill(qkv + place.packed(V, panel), place.stride(), place.T - panel);
    wait_for_copies();
    __syncthreads();
    if (__ballot_sync(ALL_LANES, wanted)) visit(keys, values, seen);
  }
}

// Writes one number for each of this warp's queries.
DEVICE void write_per_query(float* tensor, Place place, PerRow x) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    int t = place.warp_start() + row_of(2 * r);
    if (t < place.T && column_of(0) == 0) tensor[place.scalar(t)] = x[r];
  }
}

extern "C" __global__ void __launch_bounds__(128) attention_forward(
    const real* qkv, const int* positions, const int* selected, real* y, float* log_total,
    int T, int H, int group, int chunk, int top_k) {
  Place place(Q, T, H, group);
  Operand q[HEAD_TILES];
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) q[c] = place.read(qkv, Q, c);

  // The online softmax: `out` and `total` are sums of exp(score - largest) over the keys so far.
  Tile out[HEAD_TILES] = {};
  PerRow largest = {-infinity(), -infinity()}, total{};
  for_seen_panels(qkv, {positions, selected, chunk, top_k}, place,
                  [&](const Panel& keys, const Panel& values, const u64 (&seen)[2]) {
    Tile scores[PANEL_TILES], peak = along_rows(largest);
#pragma unroll
    for (int tile = 0; tile < PANEL_TILES; ++tile) {
      scores[tile] = masked_scores(q, keys, tile, seen);
      peak = Tile::each([&](int e) { return fmaxf(peak[e], scores[tile][e]); });
    }
    PerRow before = largest;
    largest = reduce_rows<Max>(peak);
    PerRow shift = map(largest, [](float e) { return e == -infinity() ? 0 : e; });  // nothing seen
    PerRow rescale = exp(before - shift);

    Tile added{};
#pragma unroll
    for (int c = 0; c < HEAD_TILES; ++c) out[c] *= along_rows(rescale);
#pragma unroll
    for (int tile = 0; tile < PANEL_TILES; ++tile) {
      Tile p = exp(scores[tile] - along_rows(shift));
      added += p;
#pragma unroll
      for (int c = 0; c < HEAD_TILES; ++c) mma(out[c], rounded(p), values.factor(tile, c));
    }
    total = total * rescale + reduce_rows<Sum>(added);
  });

  Tile inverse = along_rows(map(total, [](float e) { return 1 / e; }));
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c)
    write_tile(y + place.vector(place.warp_start()) + TILE * c, H * N, out[c] * inverse,
               T - place.warp_start());
  write_per_query(log_total, place, largest + map(total, [](float e) { return __logf(e); }));
}

// Writes dq, and `agreement` for the next kernel.
extern "C" __global__ void __launch_bounds__(128) attention_query_gradients(
    const real* dy, const real* y, const real* qkv, const float* log_total, const int* positions,
    const int* selected, real* dqkv, float* agreement,
    int T, int H, int group, int chunk, int top_k) {
  Place place(Q, T, H, group);
  Operand q[HEAD_TILES], dout[HEAD_TILES];
  Tile products{};
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) {
    q[c] = place.read(qkv, Q, c), dout[c] = place.read(dy, c);
    mma(products, dout[c], place.read(y, c).t());
  }
  // Summed just as dp is, so that where one key takes all, the two cancel exactly.
  PerRow mean_dp = diagonal(products);
  write_per_query(agreement, place, mean_dp);
  PerRow shift = PerRow::each([&](int r) {
    int t = place.warp_start() + row_of(2 * r);
    return t < T ? log_total[place.scalar(t)] : 0;
  });

  Tile dq[HEAD_TILES] = {};
  for_seen_panels(qkv, {positions, selected, chunk, top_k}, place,
                  [&](const Panel& keys, const Panel& values, const u64 (&seen)[2]) {
#pragma unroll
    for (int tile = 0; tile < PANEL_TILES; ++tile) {
      Tile p = exp(masked_scores(q, keys, tile, seen) - along_rows(shift)), dp{};
#pragma unroll
      for (int c = 0; c < HEAD_TILES; ++c) mma(dp, dout[c], values.tile(tile, c).t());
      Operand dscores = rounded(p * (dp - along_rows(mean_dp)));
#pragma unroll
      for (int c = 0; c < HEAD_TILES; ++c) mma(dq[c], dscores, keys.factor(tile, c));
    }
  });
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) place.write(dqkv, Q, c, dq[c] * SCALE);
}

// Writes dk and dv. Here the block's panel holds keys, and tiles are (key, query).
extern "C" __global__ void __launch_bounds__(128) attention_key_gradients(
    const real* dy, const real* qkv, const float* log_total, const float* agreement,
    const int* positions, const int* selected, real* dqkv,
    int T, int H, int group, int chunk, int top_k) {
  Panel &queries = dynamic_shared<Panel[2]>()[0], &douts = dynamic_shared<Panel[2]>()[1];
  __shared__ float shift[PANEL], mean_dp[PANEL];
  __shared__ u32 seen_by[PANEL_TILES][PANEL];  // by warp and query: which of the warp's keys
  Place place(K, T, H, group);
  Operand k[HEAD_TILES], v[HEAD_TILES];
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) k[c] = place.read(qkv, K, c), v[c] = place.read(qkv, V, c);

  Tile dk[HEAD_TILES] = {}, dv[HEAD_TILES] = {};
  for (int turn = 0; place.panel + turn / group * PANEL < T; ++turn) {
    int panel = place.panel + turn / group * PANEL;
    place.head = place.kv_head * group + turn % group;
    if (panel - positions[place.row + panel] >= place.panel + PANEL) break;  // later documents
    int t = threadIdx.x < PANEL ? panel + threadIdx.x : T;
    u64 seen = Sight({positions, selected, chunk, top_k}, place, t).within(place.panel);
    if (!__syncthreads_or(seen != 0)) continue;  // also: the last panels have been read
    queries.fill(qkv + place.packed(Q, panel), place.stride(), T - panel);
    douts.fill(dy + place.vector(panel), H * N, T - panel);
    if (threadIdx.x < PANEL) {
      shift[threadIdx.x] = t < T ? log_total[place.scalar(t)] : 0;
      mean_dp[threadIdx.x] = t < T ? agreement[place.scalar(t)] : 0;
      for (int w = 0; w < PANEL_TILES; ++w) seen_by[w][threadIdx.x] = seen >> TILE * w & 0xffff;
    }
    wait_for_copies();
    __syncthreads();

    for (int tile = 0; tile < PANEL_TILES; ++tile) {
      const u32* keys_of = seen_by[warp_index()] + TILE * tile;
      if (!__ballot_sync(ALL_LANES, keys_of[lane_index() % TILE])) continue;
      Tile scores{}, dp{};
#pragma unroll
      for (int c = 0; c < HEAD_TILES; ++c) {
        mma<true>(scores, k[c], queries.tile(tile, c).t());
        mma<true>(dp, v[c], douts.tile(tile, c).t());
      }
      Tile p = where([&](int key, int query) { return keys_of[query] >> key & 1; },
                     exp(scaled(scores) - along_columns(shift + TILE * tile)));
      Operand dscores = rounded(p * (dp - along_columns(mean_dp + TILE * tile)));
#pragma unroll
      for (int c = 0; c < HEAD_TILES; ++c) {
        mma(dv[c], rounded(p), douts.factor(tile, c));
        mma(dk[c], dscores, queries.factor(tile, c));
      }
    }
  }
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) {
    place.write(dqkv, K, c, dk[c] * SCALE);
    place.write(dqkv, V, c, dv[c]);
  }
}
