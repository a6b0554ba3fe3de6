// A block's rows meet their columns, a panel at a time. Rows are queries and columns keys, or the
// other way round.
//
// Each row meets one span of columns, and from row to row neither end of it moves back. A warp
// skips the panels that it meets none of, and masks only those that it does not meet all of.
#pragma once
#include "documents.cuh"
#include "panel.cuh"

// What is kept of a panel's columns: two vectors and, of queries, two numbers.
struct Stage {
  Panel first, second;
  float shift[PANEL], mean_dp[PANEL];
};

// Dynamic shared memory. One stage is copied while the other is in use.
struct Shared {
  Stage stages[2];
  Span spans[ROWS];
  int upcoming[THREADS];  // each thread's token of the next panel, so that no copy waits for it
};

// Which columns of a panel this warp's rows meet.
struct Mask {
  const Span* spans;
  int panel;

  DEVICE Span of_lane() const { return spans[WARP_ROWS * warp_index() + lane_index() % WARP_ROWS]; }

  DEVICE bool all() const {
    Span span = of_lane();
    return __all_sync(ALL_LANES, span.begin <= panel && panel + PANEL <= span.end);
  }

  DEVICE bool any(int t, int tiles = 1) const {
    Span span = of_lane();
    int left = panel + TILE * t;
    return __any_sync(ALL_LANES, span.begin < left + TILE * tiles && left < span.end);
  }

  // x, which belongs to tile t, where row and column meet, and `otherwise` elsewhere.
  DEVICE Stack keep(const Stack& x, int t, float otherwise) const {
    return Stack::each([&](int e) {
      Span span = spans[block_row(stack_row(e))];
      int column = panel + TILE * t + column_of(e % 8);
      return span.begin <= column && column < span.end ? x[e] : otherwise;
    });
  }

  // Calls visit(t, partly) for the tiles that are met, wholly or perhaps only `partly`.
  template <typename F>
  DEVICE void for_tiles(F visit) const {
    if (FAST && all()) {  // float32 products are so long that a second copy would gain nothing
#pragma unroll
      for (int t = 0; t < PANEL_TILES; ++t) visit(t, false);
    } else {
#pragma unroll 1
      for (int t = 0; t < PANEL_TILES; ++t)
        if (any(t)) visit(t, true);
    }
  }
};

// Thread i gives the `span` of row i % ROWS. Column j is token `tokens[j]`, or j if that is null.
// fetch(stage, token) starts a panel's copies, and visit(stage, mask) uses them.
//
// Panels start at multiples of their length, so the bits of a row's sums do not depend on the
// block's other rows. Past the block's last column they repeat it.
template <typename Fetch, typename Visit>
DEVICE void sweep(Span span, const int* tokens, Fetch fetch, Visit visit) {
  Shared& shared = dynamic_shared<Shared>();
  if (threadIdx.x < ROWS) shared.spans[threadIdx.x] = span;
  __syncthreads();  // every span is known
  int begin = shared.spans[0].begin / PANEL * PANEL, end = shared.spans[ROWS - 1].end;
  int* upcoming = shared.upcoming + threadIdx.x;
  auto column_in = [&](int panel) { return min(panel + Panel::named(), end - 1); };
  auto start = [&](int panel, Stage& stage, const int* token) {
    fetch(stage, tokens ? *token : column_in(panel));
    if (tokens) copy_word_async(upcoming, tokens + column_in(panel + PANEL));
  };

  start(begin, shared.stages[0], tokens ? tokens + column_in(begin) : nullptr);
  for (int panel = begin, turn = 0; panel < end; panel += PANEL, turn ^= 1) {
    wait_for_copies();
    __syncthreads();  // this stage has arrived, and the other has been read
    if (panel + PANEL < end) start(panel + PANEL, shared.stages[turn ^ 1], upcoming);
    Mask mask{shared.spans, panel};
    if (mask.any(0, PANEL_TILES)) visit(shared.stages[turn], mask);
  }
}
