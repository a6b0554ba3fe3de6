// RMSNorm, times `offset` + weight.
//
//   x, y (rows, C); weight (C); partial (row blocks, C). C is a multiple of CHANNELS.
//
// y is written in Y_FORMS and dx in DX_FORMS, as fp8.cuh's `Output` describes.
//
// Grid: the row blocks. Block: C / CHANNELS threads rounded up to a warp.
#include "fp8.cuh"
#include "row_block.cuh"

// y = add (if not null) + the norm.
extern "C" __global__ void __launch_bounds__(1024) rms_norm_forward(
    const real* x, const float* weight, const real* add, real* y, u8* y_codes, float* y_scales,
    float eps, float offset, i64 rows, int C, int block_rows) {
  RowBlock block(rows, C, block_rows);
  Output<Y_FORMS> normed{{y}, y_codes, y_scales, rows};
  Vec w = offset + block.read(weight, 0);
  wait_for_earlier_kernels();
  Vec upcoming = block.read(x, block.begin);
  for (i64 row = block.begin; row < block.end; ++row) {
    Vec input = upcoming, residual = add ? block.read(add, row) : Vec{};
    if (row + 2 < block.end) prefetch(x + block.offset(row + 2));
    if (row + 1 < block.end) upcoming = block.read(x, row + 1);
    float scale = rsqrtf(across_block<Sum>(sum(input * input)) / C + eps);
    normed.store(row, block.channel, C, residual + input * scale * w, block.live());
  }
}

// dx = dresidual (if not null) + the gradient that comes through the norm.
// `partial` is null if the weight is frozen. `y`, if not null, gets the forward's result again.
extern "C" __global__ void __launch_bounds__(1024) rms_norm_backward(
    const real* dy, const real* dresidual, const real* x, const float* weight, real* dx,
    u8* dx_codes, float* dx_scales, real* y, u8* y_codes, float* y_scales, float* partial,
    float eps, float offset, i64 rows, int C, int block_rows) {
  RowBlock block(rows, C, block_rows);
  Output<DX_FORMS> gradient{{dx}, dx_codes, dx_scales, rows};
  Output<Y_FORMS> normed{{y}, y_codes, y_scales, rows};
  Vec w = offset + block.read(weight, 0), dweight{};
  for (i64 row = block.begin; row < block.end; ++row) {
    Vec input = block.read(x, row), dnormed = block.read(dy, row);
    Vec bypass = dresidual ? block.read(dresidual, row) : Vec{};
    Values<2> means =
        across_block<Sum>(Values<2>{sum(input * input), sum(dnormed * w * input)}) * (1.0f / C);
    float scale = rsqrtf(means[0] + eps);
    Vec unit = input * scale;
    dweight += dnormed * unit;
    if (y || y_codes) normed.store(row, block.channel, C, unit * w, block.live());
    Vec through = (dnormed * w - unit * (means[1] * scale)) * scale;
    gradient.store(row, block.channel, C, bypass + through, block.live());
  }
  if (partial) block.write(partial, blockIdx.x, dweight);
}
