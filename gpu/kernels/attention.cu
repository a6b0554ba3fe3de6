// Causal attention within blocks of `chunk` tokens, which count from their document's start. It is
// dense if `chunk` is T. MoBA adds the lists of moba_lists.cu: who selected each block.
//
//   qkv, dqkv (B,T,H + 2 G,N): H query heads, then G of keys and G of values, each of which serves
//     `group` = H / G neighbouring query heads. With lists, `group` is 1.
//   y, dy (B,T,H,N); positions (B,T)
//   log_total (B,T,H): the log of each softmax's denominator, over SCALE
//   agreement (B,T,H): dy · y
//   queries, firsts (B,H,length), starts (B,H,T / chunk + 1): the lists, or null
//
// Given lists, the two kernels whose rows are queries attend to the selected blocks instead of the
// own ones. Their results then have a row for each entry, (B,length,H,...), for moba_merge.cu.
// Without lists, `length` is T.
//
// Grid: B H ceil(length / ROWS); B G ceil(T / ROWS) for the keys' gradients. Block: THREADS.
// Dynamic shared memory: `Shared`. Scores exist only as tiles in registers.
#include "softmax.cuh"
#include "sweep.cuh"

enum Part { Q, K, V };

// Which row of the batch, head and ROWS rows this block has.
struct Place {
  i64 row;
  int head, first, T, H, group;

  // Blocks start in order, so those with the most work get the lowest numbers: late queries, and
  // early keys. That order holds within each `band` of heads, which share the L2 cache.
  // A block of keys has the first head of its group.
  DEVICE Place(Part own, int length, int band, int T, int H, int group) : T(T), H(H), group(group) {
    u32 turns = (length + ROWS - 1) / ROWS, heads = own == Q ? H : H / group;
    u32 earlier = blockIdx.x / (band * turns) * band, within = blockIdx.x % (band * turns);
    u32 width = min(u32(band), gridDim.x / turns - earlier);  // the last band may be narrower
    u32 turn = within / width, row_and_head = earlier + within % width;
    row = row_and_head / heads, head = row_and_head % heads * (own == Q ? 1 : group);
    first = ROWS * (own == Q ? turns - 1 - turn : turn);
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

// A block whose rows are queries: neighbouring tokens, or entries of the lists.
struct Queries : Place {
  int end, tokens[2 * WARP_TILES];  // rows from `end` on repeat the last one
  Span keys;

  DEVICE Queries(const int* positions, const int* queries, const int* firsts, const int* starts,
                 int length, int band, int T, int H, int group, int chunk)
      : Place(Q, length, band, T, H, group) {
    end = queries ? list(starts, T / chunk + 1)[T / chunk] : T;
    if (first >= end) return;
    queries = list(queries, length);
#pragma unroll
    for (int r = 0; r < 2 * WARP_TILES; ++r) {
      int i = min(first + block_row(r), end - 1);
      tokens[r] = queries ? queries[i] : i;
    }
    int i = min(first + int(threadIdx.x % ROWS), end - 1);
    keys.begin = queries ? list(firsts, length)[i] : i - positions[row * T + i] % chunk;
    keys.end = queries ? keys.begin + chunk : i + 1;
  }

  DEVICE PerStackRow read(Head<const float> from) const {
    return PerStackRow::each([&](int r) { return *from[tokens[r]]; });
  }

  DEVICE void write(Head<float> to, PerStackRow x) const {
#pragma unroll
    for (int r = 0; r < 2 * WARP_TILES; ++r)
      if (first + block_row(r) < end && column_of(0) == 0) *to[first + block_row(r)] = x[r];
  }

  // Calls visit(keys, values, mask) for each panel that this warp's queries see any of.
  template <typename F>
  DEVICE void for_seen_panels(const real* qkv, F visit) const {
    Head<const real> k = in(qkv, K), v = in(qkv, V);
    sweep(keys, nullptr, [&](Stage& to, int token) { fill(to.first, k, to.second, v, token); },
          [&](const Stage& stage, Mask mask) { visit(stage.first, stage.second, mask); });
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2) attention_forward(
    const real* qkv, const int* positions, const int* queries, const int* firsts, const int* starts,
    real* y, float* log_total, int length, int band, int T, int H, int group, int chunk) {
  Queries own(positions, queries, firsts, starts, length, band, T, H, group, chunk);
  if (own.first >= own.end) return;
  Vectors q(own.in(qkv, Q), own.tokens);

  // The online softmax: `out` and `total` are sums of weights, shifted by the largest score so far.
  // That starts finite, so that a row which has seen nothing yet weighs its hidden keys by 0.
  Sums out;
  PerStackRow total{}, largest = total + LOWEST;
  own.for_seen_panels(qkv, [&](const Panel& keys, const Panel& values, Mask mask) {
    Stack scores[PANEL_TILES];
#pragma unroll
    for (int t = 0; t < PANEL_TILES; ++t) scores[t] = q.dot(keys, t);
    if (!mask.all()) {
#pragma unroll
      for (int t = 0; t < PANEL_TILES; ++t) scores[t] = mask.keep(scores[t], t, -infinity());
    }

    PerStackRow before = largest;
#pragma unroll
    for (int t = 0; t < PANEL_TILES; ++t) largest = fold_rows<Max>(largest, scores[t]);
    largest = across_row<Max>(largest);
    PerStackRow rescale = weight(before, largest);
    total *= rescale;
    out.scale(along_rows<Stack>(rescale));
#pragma unroll
    for (int t = 0; t < PANEL_TILES; ++t) {
      Stack p = weight(scores[t], along_rows<Stack>(largest));
      total = fold_rows<Sum>(total, p);
      out.add(p, values, t);
    }
  });

  total = across_row<Sum>(total);
  out.scale(along_rows<Stack>(map(total, [](float e) { return __fdividef(1, e); })));
  out.write(own.in(y, length, H, N), own.first, own.end);
  own.write(own.in(log_total, length, H, 1), normalising(largest, total));
}

// Writes dq (B,length,dq_heads,N), of which the first H heads are the queries'. If `agreement` is
// null, it is computed and written to `new_agreement`.
extern "C" __global__ void __launch_bounds__(THREADS, 2) attention_query_gradients(
    const real* dy, const real* y, const real* qkv, const float* log_total, const int* positions,
    const int* queries, const int* firsts, const int* starts, const float* agreement,
    float* new_agreement, real* dq, int dq_heads,
    int length, int band, int T, int H, int group, int chunk) {
  Queries own(positions, queries, firsts, starts, length, band, T, H, group, chunk);
  if (own.first >= own.end) return;
  Vectors q(own.in(qkv, Q), own.tokens), dout(own.in(dy, T, H, N), own.tokens);
  PerStackRow shift = own.read(own.in(log_total, T, H, 1)), mean_dp;
  if (agreement) {
    mean_dp = own.read(own.in(agreement, T, H, 1));
  } else {
    // Summed just as dp is, so that where one key takes all, the two cancel exactly.
    mean_dp = dout.dot(Vectors(own.in(y, T, H, N), own.tokens));
    own.write(own.in(new_agreement, T, H, 1), mean_dp);
  }

  Sums sums;
  own.for_seen_panels(qkv, [&](const Panel& keys, const Panel& values, Mask mask) {
    mask.for_tiles([&](int t, bool partly) {
      Stack scores = q.dot(keys, t), dp = dout.dot(values, t);
      Stack p = weight(scores, along_rows<Stack>(shift));
      if (partly) p = mask.keep(p, t, 0);
      sums.add(p * (dp - along_rows<Stack>(mean_dp)), keys, t);
    });
  });
  sums.scale(SCALE);
  sums.write(own.in(dq, length, dq_heads, N), own.first, own.end);
}

// Writes dk and dv. Here rows are keys. They meet the queries of their own blocks, once for each
// head of the group, and then the list of each block that any of them lies in.
extern "C" __global__ void __launch_bounds__(THREADS, 2) attention_key_gradients(
    const real* dy, const real* qkv, const float* log_total, const float* agreement,
    const int* positions, const int* queries, const int* firsts, const int* starts, real* dqkv,
    int length, int band, int T, int H, int group, int chunk) {
  Place place(K, T, band, T, H, group);
  positions += place.row * T;
  auto key_of = [&](int row) { return min(place.first + row, T - 1); };
  int tokens[2 * WARP_TILES];
#pragma unroll
  for (int r = 0; r < 2 * WARP_TILES; ++r) tokens[r] = key_of(block_row(r));
  Vectors k(place.in(qkv, K), tokens), v(place.in(qkv, V), tokens);

  auto slot_of = [&](int key) { return (key - positions[key] % chunk) / chunk; };
  int slots = T / chunk, first_slot = slot_of(place.first);
  int lists = queries ? min(slot_of(key_of(ROWS - 1)) + 1, slots) - first_slot : 0;

  Sums dk, dv;
  for (int turn = 0; turn < group + lists; ++turn) {
    Place theirs = place;
    const int* listed = nullptr;
    int key = key_of(threadIdx.x % ROWS);
    Span span;
    if (turn < group) {
      theirs.head += turn;
      span = own_queries(positions, key, T, chunk);
    } else {
      const int* start = place.list(starts, slots + 1) + first_slot + turn - group;
      int count = start[1] - start[0];
      if (count == 0) continue;
      int block = place.list(firsts, length)[*start];
      if (block > key_of(ROWS - 1)) continue;  // only a short block of this slot is here
      listed = place.list(queries, length) + *start;
      span = {key < block + chunk ? 0 : count, key < block ? 0 : count};
    }

    Head<const real> q = theirs.in(qkv, Q), dout = theirs.in(dy, T, H, N);
    Head<const float> shifts = theirs.in(log_total, T, H, 1), means = theirs.in(agreement, T, H, 1);
    auto fetch = [&](Stage& to, int token) {
      fill(to.first, q, to.second, dout, token);
      if (lane_index() >= Panel::SHARE) return;
      copy_word_async(to.shift + Panel::named(), shifts[token]);
      copy_word_async(to.mean_dp + Panel::named(), means[token]);
    };
    sweep(span, listed, fetch, [&](const Stage& stage, Mask mask) {
      const Panel &qs = stage.first, &douts = stage.second;
      mask.for_tiles([&](int t, bool partly) {
        // Mirrored for the forward's very bits: in a score of 1e5, the last one moves p by 1%.
        Stack scores = k.dot<true>(qs, t), dp = v.dot<true>(douts, t);
        Stack p = weight(scores, along_stack_columns(stage.shift + TILE * t));
        if (partly) p = mask.keep(p, t, 0);
        dv.add(p, douts, t);
        dk.add(p * (dp - along_stack_columns(stage.mean_dp + TILE * t)), qs, t);
      });
    });
    __syncthreads();  // the spans and the last stage have been read
  }
  dk.scale(SCALE);
  dk.write(place.in(dqkv, K), place.first, T);
  dv.write(place.in(dqkv, V), place.first, T);
}
