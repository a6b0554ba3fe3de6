// FlashAttention-style causal attention within blocks of `chunk` tokens, counted from each
// document's start. It is dense if `chunk` is T. MoBA adds moba_lists.cu's lists of queries.
// Tiles that lie outside the sliding `window` are skipped. With lists, `window` is T.
//
//   qkv, dqkv (B,T,H + 2 G,N): H query heads, then G of keys and G of values, each of which serves
//     `group` = H / G neighbouring query heads. With lists, `group` is 1.
//   y, dy (B,T,H,N); positions (B,T)
//   lse (B,T,H): each query's log-sum-exp, divided by SCALE
//   delta (B,T,H): dy · y
//   queries, firsts (B,H,length), starts (B,H,T / chunk + 1): the lists, or null
//
// Given lists, the forward and dq kernels attend to the blocks that each query selected, not to its
// own. Their results then have a row for each list entry, (B,H,length,...), for moba_merge.cu.
// Without lists, `length` is T.
//
// Grid: B H ceil(length / ROWS); B G ceil(T / ROWS) for dk and dv. Block: THREADS.
// Dynamic shared memory: `Shared`, and with slices `WithParts`. Scores exist only as tiles.
#include "softmax.cuh"
#include "attention_mainloop.cuh"

enum Part { Q, K, V };

// This block's batch row, head, and the first of its ROWS rows.
struct BlockCoords {
  i64 row;
  int head, first, T, H, group;

  // Blocks start in order, so those with the most work get the lowest numbers: late queries, and
  // early keys. That order holds within each `band` of heads, which share the L2 cache.
  // With keys as rows, `head` is the first query head of their group.
  DEVICE BlockCoords(Part own, int length, int band, int T, int H, int group)
      : T(T), H(H), group(group) {
    u32 tiles = (length + ROWS - 1) / ROWS, heads = own == Q ? H : H / group;
    u32 earlier = blockIdx.x / (band * tiles) * band, within = blockIdx.x % (band * tiles);
    u32 width = min(u32(band), gridDim.x / tiles - earlier);  // the last band may be narrower
    u32 tile = within / width, row_and_head = earlier + within % width;
    row = row_and_head / heads, head = row_and_head % heads * (own == Q ? 1 : group);
    first = ROWS * (own == Q ? tiles - 1 - tile : tile);
  }

  // This head in a tensor (B,rows,heads,size).
  template <typename Element>
  DEVICE Head<Element> in(Element* tensor, int rows, int heads, int size) const {
    return {tensor + (row * rows * heads + head) * size, heads * size};
  }

  template <typename Element>
  DEVICE Head<Element> in(Element* qkv, Part part) const {
    int G = H / group, own = part == Q ? head : H + (part == V) * G + head / group;
    return {qkv + (row * T * (H + 2 * G) + own) * N, (H + 2 * G) * N};
  }

  // This head in a tensor (B,H,size), which may be null.
  DEVICE const int* list(const int* lists, int size) const {
    return lists ? lists + (row * H + head) * size : nullptr;
  }
};

// A block whose rows are queries: consecutive tokens, or entries of the lists.
struct Queries : BlockCoords {
  int end, tokens[2 * WARP_TILES];  // rows from `end` on repeat the last one
  Span keys;

  DEVICE Queries(const int* positions, const int* queries, const int* firsts, const int* starts,
                 int length, int band, int T, int H, int group, int chunk, int window)
      : BlockCoords(Q, length, band, T, H, group) {
    end = queries ? list(starts, T / chunk + 1)[T / chunk] : T;
    if (first >= end) return;
    queries = list(queries, length);
#pragma unroll
    for (int r = 0; r < 2 * WARP_TILES; ++r) {
      int i = min(first + block_row(r), end - 1);
      tokens[r] = queries ? queries[i] : i;
    }
    int i = min(first + int(threadIdx.x % ROWS), end - 1);
    if (queries) keys.begin = list(firsts, length)[i], keys.end = keys.begin + chunk;
    else keys = own_keys(i, positions[row * T + i] % chunk, window);
  }

  // This head's results, in a tensor (B,T,heads,size), or with `lists` in one (B,H,length,size).
  template <typename Element>
  DEVICE Head<Element> results(Element* tensor, bool lists, int length, int heads, int size) const {
    if (lists) return {tensor + (row * H + head) * length * size, size};
    return in(tensor, T, heads, size);
  }

  DEVICE PerWarpRow read(Head<const float> from) const {
    return PerWarpRow::each([&](int r) { return *from[tokens[r]]; });
  }

  DEVICE void write(Head<float> to, PerWarpRow x) const {
#pragma unroll
    for (int r = 0; r < 2 * WARP_TILES; ++r)
      if (first + block_row(r) < end && column_of(0) == 0) *to[first + block_row(r)] = x[r];
  }

  // Calls visit(keys, values, mask) for each stage of which this warp's queries see anything.
  template <typename F>
  DEVICE void for_kv_tiles(const real* qkv, F visit) const {
    Head<const real> k = in(qkv, K), v = in(qkv, V);
    mainloop(keys, nullptr, [&](Stage& to, int token) { fill(to.first, k, to.second, v, token); },
          [&](const Stage& stage, Mask mask) { visit(stage.first, stage.second, mask); });
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) attention_forward(
    const real* qkv, const int* positions, const int* queries, const int* firsts, const int* starts,
    real* y, float* lse, int length, int band, int T, int H, int group, int chunk, int window) {
  Queries own(positions, queries, firsts, starts, length, band, T, H, group, chunk, window);
  if (own.first >= own.end) return;
  RowOperands q(own.in(qkv, Q), own.tokens);

  // Online softmax: `out` and `total` are weighted sums, relative to the running maximum `largest`.
  // That starts finite, so that masked keys weigh 0 even in a row that has seen nothing yet.
  Accumulator out;
  PerWarpRow total{}, largest = total + LOWEST;
  own.for_kv_tiles(qkv, [&](const SharedTile& keys, const SharedTile& values, Mask mask) {
    RegTile scores[STAGE_TILES];
#pragma unroll
    for (int t = 0; t < STAGE_TILES; ++t) scores[t] = q.dot(keys, t);
    sum_slices(scores);
    if (!mask.all()) {
#pragma unroll
      for (int t = 0; t < STAGE_TILES; ++t) scores[t] = mask.keep(scores[t], t, -infinity());
    }

    PerWarpRow before = largest;
#pragma unroll
    for (int t = 0; t < STAGE_TILES; ++t) largest = fold_rows<Max>(largest, scores[t]);
    largest = across_row<Max>(largest);
    PerWarpRow rescale = weight(before, largest);
    total *= rescale;
    out.scale(along_rows<RegTile>(rescale));
#pragma unroll
    for (int t = 0; t < STAGE_TILES; ++t) {
      RegTile p = weight(scores[t], along_rows<RegTile>(largest));
      total = fold_rows<Sum>(total, p);
      out.add(p, values, t);
    }
  });

  total = across_row<Sum>(total);
  out.scale(along_rows<RegTile>(map(total, [](float e) { return __fdividef(1, e); })));
  out.write(own.results(y, queries, length, H, N), own.first, own.end);
  own.write(own.results(lse, queries, length, H, 1), log_sum_exp(largest, total));
}

// Writes dq, which without lists is the first H heads of (B,T,dq_heads,N).
// With a null `delta`, it also writes `new_delta`.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) attention_query_gradients(
    const real* dy, const real* y, const real* qkv, const float* lse, const int* positions,
    const int* queries, const int* firsts, const int* starts, const float* delta, float* new_delta,
    real* dq, int dq_heads, int length, int band, int T, int H, int group, int chunk, int window) {
  Queries own(positions, queries, firsts, starts, length, band, T, H, group, chunk, window);
  if (own.first >= own.end) return;
  RowOperands q(own.in(qkv, Q), own.tokens), dout(own.in(dy, T, H, N), own.tokens);
  PerWarpRow shift = own.read(own.in(lse, T, H, 1)), row_delta;
  if (delta) {
    row_delta = own.read(own.in(delta, T, H, 1));
  } else {
    // Summed in the same order as dp, so that the two cancel exactly where the softmax is one-hot.
    PerWarpRow dots[] = {dout.dot(RowOperands(own.in(y, T, H, N), own.tokens))};
    sum_slices(dots);
    row_delta = dots[0];
    own.write(own.in(new_delta, T, H, 1), row_delta);
  }

  Accumulator sums;
  own.for_kv_tiles(qkv, [&](const SharedTile& keys, const SharedTile& values, Mask mask) {
    mask.for_tiles([&](int t, bool partly) {
      RegTile dots[] = {q.dot(keys, t), dout.dot(values, t)};
      sum_slices(dots);
      auto [scores, dp] = dots;
      RegTile p = weight(scores, along_rows<RegTile>(shift));
      if (partly) p = mask.keep(p, t, 0);
      sums.add(p * (dp - along_rows<RegTile>(row_delta)), keys, t);
    });
  });
  sums.scale(SCALE);
  sums.write(own.results(dq, queries, length, dq_heads, N), own.first, own.end);
}

// Writes dk and dv. Here rows are keys. There is a pass over the queries of their own blocks for
// each head of the group, and then one over the list of each block that any of the keys lies in.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) attention_key_gradients(
    const real* dy, const real* qkv, const float* lse, const float* delta, const int* positions,
    const int* queries, const int* firsts, const int* starts, real* dqkv,
    int length, int band, int T, int H, int group, int chunk, int window) {
  BlockCoords place(K, T, band, T, H, group);
  positions += place.row * T;
  auto key_of = [&](int row) { return min(place.first + row, T - 1); };
  int tokens[2 * WARP_TILES];
#pragma unroll
  for (int r = 0; r < 2 * WARP_TILES; ++r) tokens[r] = key_of(block_row(r));
  RowOperands k(place.in(qkv, K), tokens), v(place.in(qkv, V), tokens);

  auto slot_of = [&](int key) { return (key - positions[key] % chunk) / chunk; };
  int slots = T / chunk, first_slot = slot_of(place.first);
  int lists = queries ? min(slot_of(key_of(ROWS - 1)) + 1, slots) - first_slot : 0;

  Accumulator dk, dv;
  for (int pass = 0; pass < group + lists; ++pass) {
    BlockCoords theirs = place;
    const int* listed = nullptr;
    int key = key_of(threadIdx.x % ROWS);
    Span span;
    if (pass < group) {
      theirs.head += pass;
      span = own_queries(positions, key, T, chunk, window);
    } else {
      const int* start = place.list(starts, slots + 1) + first_slot + pass - group;
      int count = start[1] - start[0];
      if (count == 0) continue;
      int block = place.list(firsts, length)[*start];
      if (block > key_of(ROWS - 1)) continue;  // only a short block of this slot is here
      listed = place.list(queries, length) + *start;
      span = {key < block + chunk ? 0 : count, key < block ? 0 : count};
    }

    Head<const real> q = theirs.in(qkv, Q), dout = theirs.in(dy, T, H, N);
    Head<const float> shifts = theirs.in(lse, T, H, 1), means = theirs.in(delta, T, H, 1);
    auto fetch = [&](Stage& to, int token) {
      fill(to.first, q, to.second, dout, token);
      if (lane_index() >= SharedTile::PER_WARP) return;
      copy_word_async(to.shift + SharedTile::lane_token(), shifts[token]);
      copy_word_async(to.row_delta + SharedTile::lane_token(), means[token]);
    };
    mainloop(span, listed, fetch, [&](const Stage& stage, Mask mask) {
      const SharedTile &qs = stage.first, &douts = stage.second;
      mask.for_tiles([&](int t, bool partly) {
        // MIRRORED gives the forward's exact bits: in a score of 1e5, the last bit moves p by 1%.
        RegTile dots[] = {k.dot<true>(qs, t), v.dot<true>(douts, t)};
        sum_slices(dots);
        auto [scores, dp] = dots;
        RegTile p = weight(scores, along_warp_columns(stage.shift + TILE * t));
        if (partly) p = mask.keep(p, t, 0);
        dv.add(p, douts, t);
        dk.add(p * (dp - along_warp_columns(stage.row_delta + TILE * t)), qs, t);
      });
    });
    __syncthreads();  // the spans and the last stage have been read
  }
  dk.scale(SCALE);
  dk.write(place.in(dqkv, K), place.first, T);
  dv.write(place.in(dqkv, V), place.first, T);
}
