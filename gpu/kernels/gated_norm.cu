// An RMSNorm of each head, times silu(z). In oracle/ops these are rms_norm.py and swiglu.py.
//
//   x, z, y and their gradients (rows, C); weight (N); partial (row blocks, C), or null
//
// Grid: the row blocks by as many blocks as a row needs. Block: whole warps.
#define CHANNELS 8
#include "row_block.cuh"
#include "swiglu.cuh"

extern "C" __global__ void gated_norm_forward(
    const real* x, const real* z, const float* weight, real* y, float eps,
    i64 rows, int C, int block_rows) {
  wait_for_earlier_kernels();
  RowBlock block(rows, C, block_rows);
  Vec w = load<CHANNELS>(weight + block.channel % N);
  for (i64 row = block.begin; row < block.end; ++row) {
    Vec input = block.read(x, row), gate = block.read(z, row);
    float scale = rsqrtf(head_mean(input * input) + eps);
    block.write(y, row, Swiglu<CHANNELS>(gate, input * scale * w).y());
  }
}

// `y` gets the forward's result again.
extern "C" __global__ void gated_norm_backward(
    const real* dy, const real* x, const real* z, const float* weight, real* dx, real* dz, real* y,
    float* partial, float eps, i64 rows, int C, int block_rows) {
  RowBlock block(rows, C, block_rows);
  Vec w = load<CHANNELS>(weight + block.channel % N), dweight{};
  for (i64 row = block.begin; row < block.end; ++row) {
    Vec input = block.read(x, row), gate = block.read(z, row), d = block.read(dy, row);
    float scale = rsqrtf(head_mean(input * input) + eps);
    Vec unit = input * scale;
    Swiglu<CHANNELS> gated(gate, unit * w);
    Vec dnormed = gated.dup(d), dunit = dnormed * w;
    dweight += dnormed * unit;
    block.write(y, row, gated.y()), block.write(dz, row, gated.dgate(d));
    block.write(dx, row, (dunit - unit * head_mean(dunit * unit)) * scale);
  }
  if (partial) block.write(partial, blockIdx.x, dweight);
}
