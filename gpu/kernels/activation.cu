// An elementwise function, in place. One of TANH, SIGMOID and SQUARED_RELU is defined.
// The backward needs only the output y, and turns dy into dx.
//
//   x, y, dy (count)
//
// Grid: a thread for every 8 elements, in blocks of any size.
#include "squared_relu.cuh"

using Run = Values<8>;

#if defined(TANH)
DEVICE Run activate(Run x) { return map(x, [](float e) { return tanhf(e); }); }
DEVICE Run slope(Run y) { return 1 - y * y; }
#elif defined(SIGMOID)
DEVICE Run activate(Run x) { return sigmoid(x); }
DEVICE Run slope(Run y) { return y * (1 - y); }
#elif defined(SQUARED_RELU)
DEVICE Run activate(Run x) { return squared_relu(x); }
DEVICE Run slope(Run y) { return squared_relu_slope(y); }
#endif

DEVICE i64 run_start() { return 8 * (i64(blockIdx.x) * blockDim.x + threadIdx.x); }

DEVICE Run read_run(const real* tensor, i64 count) {
  i64 start = run_start();
  if (start + 8 <= count) return load<8>(tensor + start);
  return Run::each([&](int i) { return start + i < count ? get(tensor + start + i) : 0; });
}

DEVICE void write_run(real* tensor, i64 count, Run x) {
  i64 start = run_start();
  if (start + 8 <= count) return store(tensor + start, x);
#pragma unroll
  for (int i = 0; i < 8; ++i)
    if (start + i < count) put(tensor + start + i, x[i]);
}

extern "C" __global__ void activation_forward(real* x, i64 count) {
  wait_for_earlier_kernels();
  write_run(x, count, activate(read_run(x, count)));
}

extern "C" __global__ void activation_backward(real* dy, const real* y, i64 count) {
  i64 start = run_start();  // with no branch between them, both loads are under way together
  if (start + 8 <= count) store(dy + start, load<8>(dy + start) * slope(load<8>(y + start)));
  else write_run(dy, count, read_run(dy, count) * slope(read_run(y, count)));
}
