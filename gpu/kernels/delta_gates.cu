// The gated delta rule's β = sigmoid(b), and its log-decay g = -exp(A_log) softplus(a + dt_bias).
//
//   ba, dba (rows, 2, C): b and a, for C heads; vectors (2, C): A_log and dt_bias
//   beta, g, dbeta, dg (rows, C); partial (row blocks, 2, C), or null
//
// Grid: the row blocks by as many blocks as a row needs. Block: whole warps.
// Nothing need be aligned.
#define CHANNELS 1
#include "row_block.cuh"

struct Gates {
  Vec rate, b, step, g;

  DEVICE Gates(RowBlock block, const real* ba, const float* vectors, i64 row)
      : rate(exp(block.read(vectors, 0))),
        b(block.read(ba, 2 * row)),
        step(block.read(ba, 2 * row + 1) + block.read(vectors, 1)) {
    g = -rate * map(step, [](float e) { return fmaxf(e, 0) + log1pf(expf(-fabsf(e))); });
  }
};

extern "C" __global__ void delta_gates_forward(
    const real* ba, const float* vectors, float* beta, float* g, i64 rows, int C, int block_rows) {
  wait_for_earlier_kernels();
  RowBlock block(rows, C, block_rows);
  for (i64 row = block.begin; row < block.end; ++row) {
    Gates own(block, ba, vectors, row);
    block.write(beta, row, sigmoid(own.b)), block.write(g, row, own.g);
  }
}

extern "C" __global__ void delta_gates_backward(
    const float* dbeta, const float* dg, const real* ba, const float* vectors, real* dba,
    float* partial, i64 rows, int C, int block_rows) {
  RowBlock block(rows, C, block_rows);
  Vec dvectors[2] = {};
  for (i64 row = block.begin; row < block.end; ++row) {
    Gates own(block, ba, vectors, row);
    Vec ddecay = block.read(dg, row), da = -ddecay * own.rate * sigmoid(own.step);
    block.write(dba, 2 * row, block.read(dbeta, row) * sigmoid(own.b) * sigmoid(-own.b));
    block.write(dba, 2 * row + 1, da);
    dvectors[0] += ddecay * own.g, dvectors[1] += da;
  }
  if (partial) block.write_partial(partial, dvectors);
}
