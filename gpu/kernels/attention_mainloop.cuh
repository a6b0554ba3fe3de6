// Attention's main loop: a block holds ROWS rows of the scores, and walks over their columns
// STAGE_TOKENS at a time. Rows are queries and columns keys, or the reverse for dk and dv.
//
// Each row sees one span of columns, whose two ends never decrease from row to row. A warp skips
// the stages of which it sees nothing, and masks only those that it sees in part. With slices
// the warps meet at barriers, so they all decide alike.
#pragma once
#include "attention_tiles.cuh"
#include "documents.cuh"

// One pipeline stage: k and v of its columns, or q and dy with each query's lse and delta.
struct Stage {
  SharedTile first, second;
  float shift[STAGE_TOKENS], row_delta[STAGE_TOKENS];
};

// Dynamic shared memory. Of two stages, one is loaded while the other is in use.
struct Shared {
  Stage stages[STAGES];
  Span spans[ROWS];
  int upcoming[THREADS];  // each thread's token index for the next stage, loaded ahead
};

// Turns each warp's dot products over its slice into those over the whole head.
template <int COUNT, int n>
DEVICE void sum_slices(Values<n> (&x)[COUNT]) {
  if constexpr (SLICES > 1) {
    struct WithParts : Shared {
      float parts[2][RegTile::SIZE][THREADS];
    };
    auto& parts = dynamic_shared<WithParts>().parts;
    __syncthreads();  // the previous parts have been read
#pragma unroll
    for (int i = 0; i < COUNT * n; ++i) parts[i / n][i % n][threadIdx.x] = x[i / n][i % n];
    __syncthreads();  // every slice has given its parts
    int first = warp_index() / SLICES * SLICES * 32 + lane_index();
#pragma unroll
    for (int i = 0; i < COUNT * n; ++i) {
      const float* own = parts[i / n][i % n] + first;
      x[i / n][i % n] = sum(Values<SLICES>::each([&](int slice) { return own[32 * slice]; }));
    }
  }
}

// The attention mask of this warp's rows, for the stage that starts at column `offset`.
struct Mask {
  const Span* spans;
  int offset;

  DEVICE Span of_lane() const {
    if (SLICES > 1) return spans[lane_index() % 2 * (ROWS - 1)];  // the block's first and last row
    return spans[warp_row() + lane_index() % WARP_ROWS];
  }

  DEVICE bool all() const {
    Span span = of_lane();
    return __all_sync(ALL_LANES, span.begin <= offset && offset + STAGE_TOKENS <= span.end);
  }

  DEVICE bool any(int t, int tiles = 1) const {
    Span span = of_lane();
    int left = offset + TILE * t;
    return SLICES > 1 || __any_sync(ALL_LANES, span.begin < left + TILE * tiles && left < span.end);
  }

  // Returns x, the stage's 16-column tile t, with `otherwise` in its masked elements.
  DEVICE RegTile keep(const RegTile& x, int t, float otherwise) const {
    return RegTile::each([&](int e) {
      Span span = spans[block_row(lane_row(e))];
      int column = offset + TILE * t + column_of(e % 8);
      return span.begin <= column && column < span.end ? x[e] : otherwise;
    });
  }

  // Calls visit(t, partly) for each tile that is not wholly masked. If `partly`, it needs `keep`.
  template <typename F>
  DEVICE void for_tiles(F visit) const {
    if (FAST && all()) {  // in float32 the matmuls are so slow that unrolling would gain nothing
#pragma unroll
      for (int t = 0; t < STAGE_TILES; ++t) visit(t, false);
    } else {
#pragma unroll 1
      for (int t = 0; t < STAGE_TILES; ++t)
        if (any(t)) visit(t, true);
    }
  }
};

// Thread i passes the `span` of row i % ROWS. Column j is token `tokens[j]`, or j if that is null.
// fetch(stage, token) starts a stage's copies, and visit(stage, mask) computes on them.
//
// Stages start at multiples of STAGE_TOKENS, so the bits of a row's sums do not depend on the
// block's other rows. Columns past the block's last one repeat it.
template <typename Fetch, typename Visit>
DEVICE void mainloop(Span span, const int* tokens, Fetch fetch, Visit visit) {
  Shared& shared = dynamic_shared<Shared>();
  if (threadIdx.x < ROWS) shared.spans[threadIdx.x] = span;
  __syncthreads();  // every span is known
  int begin = shared.spans[0].begin / STAGE_TOKENS * STAGE_TOKENS, end = shared.spans[ROWS - 1].end;
  int* upcoming = shared.upcoming + threadIdx.x;
  auto column_in = [&](int offset) { return min(offset + SharedTile::lane_token(), end - 1); };
  auto load = [&](int offset, Stage& stage, const int* token) {
    fetch(stage, tokens ? *token : column_in(offset));
    if (tokens) copy_word_async(upcoming, tokens + column_in(offset + STAGE_TOKENS));
  };

  load(begin, shared.stages[0], tokens ? tokens + column_in(begin) : nullptr);
  for (int offset = begin, buffer = 0; offset < end; offset += STAGE_TOKENS, buffer ^= STAGES - 1) {
    wait_for_copies();
    __syncthreads();  // this stage has arrived, and the other has been read
    bool more = offset + STAGE_TOKENS < end;
    if (more && STAGES > 1) load(offset + STAGE_TOKENS, shared.stages[buffer ^ 1], upcoming);
    Mask mask{shared.spans, offset};
    if (mask.any(0, STAGE_TILES)) visit(shared.stages[buffer], mask);
    if (more && STAGES == 1) {
      __syncthreads();  // the only stage has been read
      load(offset + STAGE_TOKENS, shared.stages[0], upcoming);
    }
  }
}
