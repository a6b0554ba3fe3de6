// Attention for decoding: each token by itself, against the cache that pages.cuh describes.
//
//   qkv (rows, H + 2 G, N); y (rows, H, N), zero for padding
//   selected (rows, H, top_k), or null: MoBA's earlier blocks of `chunk` tokens, or -1
//
// A query sees the last `window` keys of its own block, itself among them, and the selected blocks.
//
// Its keys are dealt out, a tile at a time, to `splits` warps, and `cached_attention_merge` joins
// their parts. A warp takes up to HEADS query heads that share their keys, and SLICE channels of y.
//
//   parts (rows, H, splits, N): the weighted values; totals (rows, H, splits, 2): the largest
//   score, and the sum of the weights under it
#include "direct_tiles.cuh"
#include "documents.cuh"
#include "pages.cuh"
#include "softmax.cuh"

constexpr int THREADS = 128, HEADS = TILE / 2, SLICE = N < 128 ? N : 128, SLICES = N / SLICE;
constexpr int STRIPS = (SLICE - 1) / STRIP + 1;
constexpr int MERGED = 8;  // splits, by one thread

// Writes each token's keys and values into its page. Grid: rows by any number. Any block size.
extern "C" __global__ void cache_append(
    const real* qkv, const int* positions, const int* slots, const int* table, real* cache,
    int width, int H, int G) {
  int slot = slots[blockIdx.x], position = positions[blockIdx.x];
  Pages pages(table, width, slot, G);
  bool is_kept = slot >= 0 && pages.page(position) >= 0;
  wait_for_earlier_kernels();
  if (!is_kept) return;
  const real* from = qkv + (i64(blockIdx.x) * (H + 2 * G) + H) * N;
  int first = RUN * (blockIdx.y * blockDim.x + threadIdx.x);
  for (int c = first; c < 2 * G * N; c += RUN * gridDim.y * blockDim.x)
    put(cache + pages.at(position, c / N) * N + c % N, fetch<RUN>(from + c));
}

// A warp's online softmax. Both halves of a tile have the same heads: the top one gets the weights
// as they are rounded, and the bottom one what that lost.
struct Attender {
  const real* q;  // this lane's head, or null
  int left;       // the slice's first channel
  PerRow largest = PerRow{} + LOWEST, total{};
  Tile sums[STRIPS][2] = {};

  // Takes those keys of the tile from `first` on that are in the span.
  DEVICE void add(const real* keys, const real* values, int first, Span span) {
    auto sees = [&](int key) { return span.begin <= first + key && first + key < span.end; };
    auto strip = [&](const real* tile, int c) {
      bool exists = own_run() < N;
      const real* top = tile + row_of(0) * N + c + own_run();
      return Strip{fetch_if(exists && sees(row_of(0)), top),
                   fetch_if(exists && sees(row_of(2)), top + 8 * N)};
    };
    Strip v[STRIPS];
    Tile scores{};
#pragma unroll 1
    for (int slice = 0; slice < N; slice += SLICE) {
      Strip k[STRIPS];
#pragma unroll
      for (int s = 0; s < STRIPS; ++s) k[s] = strip(keys, slice + s * STRIP);
#pragma unroll
      for (int s = 0; s < STRIPS; ++s)
        if (slice == 0) v[s] = strip(values, left + s * STRIP);
#pragma unroll
      for (int s = 0; s < STRIPS; ++s) {
        auto query = fetch_if(q && own_run() < N, q + slice + s * STRIP + own_run());
        mma(scores, Strip{query, query}, k[s]);
      }
    }
    scores = Tile::each([&](int e) { return sees(column_of(e)) ? scores[e] : -infinity(); });
    PerRow peak = across_row<Max>(fold_rows<Max>(largest, scores)), rescale = weight(largest, peak);
    Tile weights = weight(scores, along_rows(peak));
    largest = peak, total = fold_rows<Sum>(total * rescale, weights);
    auto is_bottom = [](int row, int) { return row >= HEADS; };
    Operand p = rounded(weights - where(is_bottom, widened(rounded(weights))));
#pragma unroll
    for (int i = 0; i < 2 * STRIPS; ++i) {
      Tile& sum = sums[i / 2][i % 2];
      sum *= rescale[0];
      mma(sum, p, Operand(v[i / 2][i % 2].t()).t());
    }
  }
};

// Grid: a warp for each row, key head, HEADS of its queries, slice and split. Block: THREADS.
extern "C" __global__ void __launch_bounds__(THREADS, FAST ? 3 : 1) cached_attention(
    const real* qkv, const int* positions, const int* slots, const int* table, const real* cache,
    const int* selected, float* parts, float* totals,
    int rows, int width, int H, int G, int window, int chunk, int top_k, int splits) {
  int group = H / G, batches = (group - 1) / HEADS + 1;
  i64 row = i64(blockIdx.x) * (THREADS / 32) + warp_index();
  auto take = [&](int count) {
    int own = row % count;
    return row /= count, own;
  };
  int split = take(splits), left = SLICE * take(SLICES);
  int member = HEADS * take(batches) + row_of(0), shared = take(G), head = shared * group + member;
  if (row >= rows) return wait_for_earlier_kernels();
  int slot = slots[row], position = positions[row];
  Pages pages(table, width, slot, G);
  Span span = slot < 0 ? Span{} : own_keys(position, position % chunk, window);
  int first = (span.begin / TILE + split) * TILE, to_values = G * PAGE * N;
  auto keys_at = [&](int key) {
    return key < span.end ? cache + pages.at(key, shared) * N : nullptr;
  };
  const real* keys = keys_at(first);
  for (int c = lane_index() * 64; keys && c < TILE * N; c += 32 * 64)
    prefetch(keys + c), prefetch(keys + to_values + c);
  Attender own{member < group ? qkv + (row * (H + 2 * G) + head) * N : nullptr, left};
  wait_for_earlier_kernels();

  for (int choice = 0;; ++choice) {
    for (; keys; first += splits * TILE) {
      const real* next = keys_at(first + splits * TILE);
      own.add(keys, keys + to_values, first, span), keys = next;
    }
    int block = choice < top_k ? selected[(row * G + shared) * top_k + choice] : -1;
    if (block < 0) break;
    span = {block * chunk, (block + 1) * chunk};
    first = (span.begin / TILE + split) * TILE, keys = keys_at(first);
  }

  float total = across_row<Sum>(own.total)[0];
  if (!own.q || own_run() >= N) return;
  i64 part = (row * H + head) * splits + split;
  if (left + own_run() == 0) store(totals + 2 * part, Values<2>{own.largest[0], total});
#pragma unroll
  for (int s = 0; s < STRIPS; ++s) {
    Values<RUN> run = run_of(own.sums[s], 0) + run_of(own.sums[s], 1);
    store(parts + part * N + left + s * STRIP + own_run(), run);
  }
}

// Grid: `lanes` threads for every four channels of y's `count` heads. Block: whole warps.
// `lanes` is a power of two, and at least splits / MERGED.
extern "C" __global__ void cached_attention_merge(
    const float* parts, const float* totals, real* y, i64 count, int splits, int lanes) {
  i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x, at = thread / lanes * 4;
  i64 first = min(at / N, count - 1) * splits;
  auto across = [&](auto op, auto x) {
    for (int distance = 1; distance < lanes; distance *= 2)
      x = map(x, [&](float e) { return op.of(e, __shfl_xor_sync(ALL_LANES, e, distance)); });
    return x;
  };
  wait_for_earlier_kernels();
  Values<2> own[MERGED];
  Values<4> values[MERGED], sums{};
#pragma unroll
  for (int i = 0; i < MERGED; ++i) {
    int split = threadIdx.x % lanes * MERGED + i;
    own[i] = split < splits ? load<2>(totals + 2 * (first + split)) : Values<2>{LOWEST, 0};
    values[i] = split < splits ? load<4>(parts + (first + split) * N + at % N) : Values<4>{};
  }
  float largest = LOWEST, total = 0;
#pragma unroll
  for (int i = 0; i < MERGED; ++i) largest = fmaxf(largest, own[i][0]);
  Values<1> peak = across(Max{}, Values<1>{largest});
#pragma unroll
  for (int i = 0; i < MERGED; ++i) {
    float share = weight(Values<1>{own[i][0]}, peak)[0];
    sums += values[i] * share, total += own[i][1] * share;
  }
  total = across(Sum{}, Values<1>{total})[0], sums = across(Sum{}, sums);
  if (at < count * N && threadIdx.x % lanes == 0) store(y + at, sums * (total ? 1 / total : 0));
}
