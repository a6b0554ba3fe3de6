// What Hopper's matmuls do with their result, by EPILOGUE:
//
//   SUM                     out (m,n) = result + side (m,n), which may be null
//   SWIGLU                  b has 2n rows. gate_up (m,2n) = result; out (m,n) = its SwiGLU
//   SWIGLU_BACKWARD         result is the gradient of the SwiGLU of side (m,2n). gate_up, which may
//                           be side, gets side's gradient, and out (m,n) that SwiGLU, recomputed
//   SQUARED_RELU            out (m,n) = that of the result
//   SQUARED_RELU_BACKWARD   result is the gradient of the forward's output `side`, and out (m,n)
//                           that of its input
//
// In oracle/ops these are swiglu.py and activations.py.
#pragma once
#include "squared_relu.cuh"
#include "swiglu.cuh"
#include "warpgroup.cuh"

enum Epilogue { SUM, SWIGLU, SWIGLU_BACKWARD, SQUARED_RELU, SQUARED_RELU_BACKWARD };

constexpr int COLUMNS = 256, EPILOGUE_WARPS = 3;
constexpr int OUTPUTS = EPILOGUE == SWIGLU ? COLUMNS / 2 : COLUMNS;  // a tile's columns of `out`
// The halves of `side` that an activation's backward reads.
constexpr int SIDES = EPILOGUE == SWIGLU_BACKWARD ? 2 : EPILOGUE == SQUARED_RELU_BACKWARD;

struct Corner {
  int top, left;
};

// `out_map` is TMA's view of `out`.
template <typename Out = RealOutput>
struct Outputs {
  const real* side;
  RealOutput gate_up;
  Out out;
  const TensorMap& out_map;
  int m, n;

  DEVICE const real* side_at(Corner corner, int row, int column) const {
    return side + offset_of(u32(corner.top + row), corner.left + column, SIDES == 2 ? 2 * n : n);
  }
};

// Takes output tiles from the consumers to memory during the next main loop.
//
// TMA stores a SUM. The other epilogues run in chunks of BATCH rows for each lane, on the producer
// warpgroup's spare warps. The chunks that are left when the loop ends, the consumers take too.
template <int BATCH>
struct HandOff {
  static constexpr int LANES = OUTPUTS / RUN, STEP = 32 / LANES;  // in a row; a warp's rows at once
  static constexpr int CHUNKS = EPILOGUE == SUM ? 1 : ROWS / (BATCH * STEP);

  SharedTile<ROWS, COLUMNS> tile;
  Barrier empty, full, drained;
  int claims;
  Corner place;  // where `tile` lies in the output, so that no consumer computes that

  DEVICE void init() {
    init_barrier(empty, 32 * EPILOGUE_WARPS), init_barrier(full, 32 * CONSUMER_WARPS);
    init_barrier(drained, CHUNKS), claims = 0;
  }

  // A spare warp's work on the block's tile `number`.
  template <typename To>
  DEVICE void take(Corner corner, u32 number, const To& to) {
    wait(drained, number - 1);
    int column = lane_index() * RUN;
    if (EPILOGUE == SUM && to.side && corner.left + column < to.n) {
      for (int row = warp_index() - 1; row < min(ROWS, to.m - corner.top); row += EPILOGUE_WARPS)
        copy_async(tile.at(row, column), to.side_at(corner, row, column), true);
      wait_for_copies();
    }
    if (threadIdx.x == 32) place = corner;
    arrive(empty);
    if (EPILOGUE == SUM && threadIdx.x == 32) store_whole(corner, number, to.out_map);
    take_chunks(number, to);
  }

  // A consumer hands its sums over, once it has helped with the previous tile. Meanwhile they
  // wait rounded, which leaves it more registers.
  template <typename To>
  DEVICE void give(const RegTile<COLUMNS>& sums, u32 number, const To& to) {
    Operands<COLUMNS> ready(sums);
#pragma unroll
    for (int i = 0; i < COLUMNS / 4 * (EPILOGUE != SUM); ++i)
      fence_operand(ready.tiles[i / 4].quarters[i % 4].bits);
    if (number > 0) take_chunks(number - 1, to);
    wait(empty, number);
    if (EPILOGUE == SUM && to.side) {
#pragma unroll
      for (int t = 0; t < COLUMNS / TILE; ++t)
        tile.write(t, rounded(tile_of(sums, t) + widened(tile.read(t))));
    } else {
#pragma unroll
      for (int t = 0; t < COLUMNS / TILE; ++t) tile.write(t, ready.tiles[t]);
    }
    if (EPILOGUE == SUM) fence_async_proxy();
    arrive(full);
  }

  // Every warp but the producer claims chunks until none is left, so each claims one too many.
  template <typename To>
  DEVICE void take_chunks(u32 number, const To& to) {
    if (EPILOGUE == SUM) return;
    wait(full, number);
#pragma unroll 1
    while (true) {
      u32 claim = warp_uniform(lane_index() == 0 ? atomicAdd(&claims, 1) : 0);
      u32 chunk = claim - number * (CHUNKS + EPILOGUE_WARPS + CONSUMER_WARPS);
      if (chunk >= CHUNKS) return;
      epilogue(place, chunk * BATCH * STEP + lane_index() / LANES, to);
      __syncwarp();
      if (lane_index() == 0) arrive(drained);
    }
  }

 private:
  DEVICE void store_whole(Corner corner, u32 number, const TensorMap& map) {
    wait(full, number);
#pragma unroll
    for (int i = 0; i < ROWS / BOX * COLUMNS / BOX; ++i) {
      int row = i % (ROWS / BOX) * BOX, column = i / (ROWS / BOX) * BOX;
      tma_store(map, corner.top + row, corner.left + column, tile.at(row, column));
    }
    wait_for_tma_stores(), arrive(drained);
  }

  // A lane takes a run in each of BATCH rows from `first` on, whose loads are in flight together.
  template <typename To>
  DEVICE void epilogue(Corner corner, int first, const To& to) {
    int n = to.n, column = lane_index() % LANES * RUN, left = corner.left + column;
    auto is_live = [&](int i) { return corner.top + first + i * STEP < to.m && left < n; };
    auto result = [&](int i, int half) {
      return tile.at(first + i * STEP, column + half * OUTPUTS);
    };
    Packed<real, RUN> inputs[BATCH][2];  // the activation's: its gate and up, or just one
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const real* side = is_live(i) ? to.side_at(corner, first + i * STEP, column) : to.side;
#pragma unroll
      for (int half = 0; half < (SIDES ? SIDES : COLUMNS / OUTPUTS); ++half)
        inputs[i][half] = fetch<RUN>(SIDES ? side + half * n : result(i, half));
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      u32 row = corner.top + first + i * STEP;
      auto write = [&](Values<RUN> run) { to.out.store(row, left, n, run, is_live(i)); };
      auto write_half = [&](int half, auto run) {
        to.gate_up.store(row, left + half * n, 2 * n, run, is_live(i));
      };
      if constexpr (EPILOGUE == SWIGLU) {
        write_half(0, inputs[i][0]), write_half(1, inputs[i][1]);
        write(Swiglu<RUN>(unpack(inputs[i][0]), unpack(inputs[i][1])).y());
      } else if constexpr (EPILOGUE == SWIGLU_BACKWARD) {
        Swiglu<RUN> swiglu(unpack(inputs[i][0]), unpack(inputs[i][1]));
        Values<RUN> dy = load<RUN>(result(i, 0));
        write(swiglu.y()), write_half(1, swiglu.dup(dy)), write_half(0, swiglu.dgate(dy));
      } else if constexpr (EPILOGUE == SQUARED_RELU) {
        write(squared_relu(unpack(inputs[i][0])));
      } else {
        write(load<RUN>(result(i, 0)) * squared_relu_slope(unpack(inputs[i][0])));
      }
    }
  }
};
