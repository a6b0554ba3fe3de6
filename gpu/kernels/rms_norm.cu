// RMSNorm. x, y (rows, C); weight (C); partial (strips, C). C is a multiple of CHANNELS.
//
// Grid: one block per strip. Block: C / CHANNELS threads rounded up to a warp.
#include "strip.cuh"

extern "C" __global__ void __launch_bounds__(1024) rms_norm_forward(
    const real* x, const float* weight, real* y, float eps, i64 rows, int C, int strip_rows) {
  Strip strip(rows, C, strip_rows);
  Vec w = strip.read(weight, 0), upcoming = strip.read(x, strip.begin);
  for (i64 row = strip.begin; row < strip.end; ++row) {
    Vec input = upcoming;
    if (row + 1 < strip.end) upcoming = strip.read(x, row + 1);
    float scale = rsqrtf(across_block<Sum>(sum(input * input)) / C + eps);
    strip.write(y, row, input * scale * w);
  }
}

// dx = dresidual (if not null) + the gradient that comes through the norm.
// `partial` is null if the weight is frozen. `y`, if not null, gets the forward's result again.
extern "C" __global__ void __launch_bounds__(1024) rms_norm_backward(
    const real* dy, const real* dresidual, const real* x, const float* weight, real* dx,
    real* y, float* partial, float eps, i64 rows, int C, int strip_rows) {
  Strip strip(rows, C, strip_rows);
  Vec w = strip.read(weight, 0), dweight{};
  for (i64 row = strip.begin; row < strip.end; ++row) {
    Vec input = strip.read(x, row), dnormed = strip.read(dy, row);
    Vec bypass = dresidual ? strip.read(dresidual, row) : Vec{};
    Values<2> means =
        across_block<Sum>(Values<2>{sum(input * input), sum(dnormed * w * input)}) * (1.0f / C);
    float scale = rsqrtf(means[0] + eps);
    Vec unit = input * scale;
    dweight += dnormed * unit;
    if (y) strip.write(y, row, unit * w);
    strip.write(dx, row, bypass + (dnormed * w - unit * (means[1] * scale)) * scale);
  }
  if (partial) strip.write(partial, blockIdx.x, dweight);
}
