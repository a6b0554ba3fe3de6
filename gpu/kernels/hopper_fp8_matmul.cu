// hopper_matmul.cuh's matmul with a and b in FP8, as fp8.cuh stores them. The adapter is bfloat16.
//
// b is tiled, and has a row for each column of the result, whatever TRANSPOSED says of lora_w. With
// SWIGLU, n is a multiple of FP8_BLOCK. `out` is written in OUT_FORMS. The tensor cores' sums of
// FP8 have only 14 bits, so they take one block of k at a time, which is then promoted: scaled, and
// added up in float32.
//
// If WIDE, there is no adapter and no epilogue. The sum is split into `parts`, whose results go to
// wide (parts,m,n), or with `accumulate` are added to it.
#include "fp8.cuh"
#include "hopper_matmul.cuh"

constexpr int STAGES = WIDE ? 4 : 3, HALVES = COLUMNS / FP8_BLOCK;

using Half = RegTile<FP8_BLOCK>;

struct Scales {
  float a[ROWS], b[HALVES];
};

struct Shared {
  Stage stages[STAGES];
#if !WIDE
  HandOff<4> output;
#endif
  Scales scales[STAGES];
  Pipeline<STAGES, CLUSTER> pipeline;

  DEVICE void init() {
    pipeline.init(1 + 32);  // TMA's arrival, and each of the producer's lanes for the scales
#if !WIDE
    output.init();
#endif
  }
};

// The blocks of k that a tile's part of the sum has.
struct Blocks {
  int begin, end;

  DEVICE Blocks(const Tiles& tiles, int k)
      : begin(k / FP8_BLOCK * tiles.part / tiles.parts),
        end(k / FP8_BLOCK * (tiles.part + 1) / tiles.parts) {}
};

// The producer warp. Its first lane loads the codes, and all its lanes the scales.
struct Producer {
  const TensorMap &a, &b, &lora_x, &lora_w;
  const float *a_scales, *b_scales;
  int m, n, rank;

  DEVICE void produce(Shared& shared, u32& item, Corner tile, Blocks blocks) const {
    for (int block = blocks.begin; block < blocks.end + (rank + BOX - 1) / BOX; ++block, ++item) {
      Barrier& barrier = shared.pipeline.wait_empty(item);
      Stage& stage = shared.stages[item % STAGES];
      if (lane_index() == 0) {
        arrive_expect_tx(barrier, sizeof(Stage));
        if (block < blocks.end) fill<true>(stage, a, b, tile, n, BOX * block, barrier);
        else fill<TRANSPOSED>(stage, lora_x, lora_w, tile, n, BOX * (block - blocks.end), barrier);
      }
      if (block < blocks.end) fill_scales(shared.scales[item % STAGES], tile, block);
      arrive_after_copies(barrier);
    }
  }

  // Beyond a matrix it takes the last scale, which meets codes that TMA has made zero.
  DEVICE void fill_scales(Scales& to, Corner tile, i64 block) const {
    int lane = lane_index(), columns = n * (COLUMNS / OUTPUTS);
#pragma unroll
    for (int i = 0; i < ROWS / 32; ++i) {
      int row = 32 * i + lane;
      copy_word_async(to.a + row, a_scales + block * m + min(tile.top + row, m - 1));
    }
    int column = min(result_column(tile, lane * FP8_BLOCK, n), columns - 1);
    if (lane < HALVES) copy_word_async(to.b + lane, b_scales + block * columns + column);
  }
};

// A consumer. While it promotes one half of a tile's columns, the other consumer's wgmmas run.
struct Consumer {
  Shared& shared;
  u32& item;
  RegTile<COLUMNS>& sums;
  int top = consumer_top();
  Half part{};  // one for all uses, or ptxas spills

  DEVICE void add_blocks(Blocks blocks) {
    int index = shared.pipeline.wait_full(item);
    for (int next = blocks.begin + 1; next <= blocks.end; ++next) {
      promote(0, issue(index, 0));
      PerRow scale = issue(index, 1);
      if (next < blocks.end) index = shared.pipeline.wait_full(item + 1);
      promote(1, scale);
    }
  }

  DEVICE void add_lora(int rank) {
    for (int inner = 0; inner < rank; inner += BOX) {
      const Stage& stage = shared.stages[shared.pipeline.wait_full(item)];
#pragma unroll
      for (int half = 0; half < HALVES; ++half) {
        int t = 0;
#pragma unroll 1
        do wgmma_fence(), multiply(part, stage, top, half * FP8_BLOCK, t, t > 0), wgmma_commit();
        while (TILE * ++t < min(rank - inner, BOX));
        promote(half, PerRow{1, 1});
      }
    }
  }

 private:
  // Starts a stage's matmul for this half, and returns the scale of each of the lane's rows.
  DEVICE PerRow issue(int index, int half) {
    const Stage& stage = shared.stages[index];
    wgmma_fence();
#pragma unroll
    for (int t = 0, first = half * FP8_BLOCK; t < BOX / TILE; ++t)
      wgmma_e4m3(part.v, stage.a.across(top, t), stage.transposed.across(first, t), t > 0);
    wgmma_commit();
    const float* own = shared.scales[index].a + warp_row() + row_of(0);
    return PerRow{own[0], own[8]} * shared.scales[index].b[half];
  }

  // Waits for the running matmul and adds it to the sums. The last half frees the stage.
  DEVICE void promote(int half, PerRow scale) {
    wgmma_wait<0>();
    fence_operand(part);
    if (half == HALVES - 1) fence_operand(scale), shared.pipeline.release(item++);
#pragma unroll
    for (int e = 0; e < Half::SIZE; ++e) {
      float& sum = sums[half * Half::SIZE + e];
      sum += part[e] * scale[e / 2 % 2];
      fence_operand(sum);  // so that `part` is free before the next wgmma
    }
  }
};

// Storing the sums themselves in pairs would put each in the register bank of its part, and slow
// the promotion. So they are multiplied by a 1 that the compiler does not know.
DEVICE void write_wide(float* wide, const RegTile<COLUMNS>& sums, Corner tile, int m, int n,
                       bool accumulate) {
  float one = m > 0;
#pragma unroll
  for (int e = 0; e < COLUMNS / 2; e += 2) {
    int row = tile.top + warp_row() + row_of(e), column = tile.left + column_of(e);
    float* to = wide + offset_of(u32(row), column, n);
    Values<2> pair = one * Values<2>{sums[e], sums[e + 1]};
    if (row < m && column < n && accumulate) add_to(to, pair[0], pair[1]);
    if (row < m && column < n && !accumulate) store(to, pair);
  }
  __syncwarp();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER, 1, 1)
hopper_fp8_matmul(
    const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
    const __grid_constant__ TensorMap lora_x, const __grid_constant__ TensorMap lora_w,
    const __grid_constant__ TensorMap out_map,
    const float* a_scales, const float* b_scales, const real* side, real* gate_up, real* out,
    u8* out_codes, float* out_scales, float* wide, int m, int n, int k, int rank, int parts,
    int accumulate) {
  Shared& shared = init_shared<Shared>();
  sync_cluster();  // the peer's barriers are initialised too
  Tiles tiles(m, n, WIDE ? parts : 1);
  Producer producer{a, b, lora_x, lora_w, a_scales, b_scales, m, n, WIDE ? 0 : rank};
  u32 item = 0;
  auto produce = [&] { producer.produce(shared, item, tiles, Blocks(tiles, k)); };
  auto consume = [&](RegTile<COLUMNS>& sums) {
    Consumer consumer{shared, item, sums};
    consumer.add_blocks(Blocks(tiles, k)), consumer.add_lora(producer.rank);
  };
#if WIDE
  if (warpgroup() == 0) {
    take_registers<true, 40>();
    if (warp_uniform(warp_index()) == 0)
      while (tiles.next()) produce();
    sync_cluster();  // the peer has made its last arrival here
  } else {
    take_registers<false, 40>();
    while (tiles.next()) {
      RegTile<COLUMNS> sums{};
      consume(sums);
      write_wide(wide + i64(tiles.part) * m * n, sums, tiles, m, n, accumulate);
    }
    sync_cluster();
  }
#else
  Outputs<Output<OUT_FORMS>> to{side, {gate_up}, {{out}, out_codes, out_scales, m}, out_map, m, n};
  run_roles<72>(shared.output, tiles, to, produce, consume);
#endif
}
