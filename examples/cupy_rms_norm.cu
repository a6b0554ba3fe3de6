// RMSNorm in float32. Both kernels take one block of THREADS threads for each row of C channels.

constexpr int THREADS = 256;
constexpr float EPS = 1e-6f;

// The sum of every thread's value, for every thread.
__device__ float block_sum(float value) {
    __shared__ float partial[THREADS];
    partial[threadIdx.x] = value;
    __syncthreads();
    for (int half = THREADS / 2; half > 0; half /= 2) {
        if (threadIdx.x < half) partial[threadIdx.x] += partial[threadIdx.x + half];
        __syncthreads();
    }
    return partial[0];
}

// x, y (rows,C); weight (C); inverse_rms (rows), for the backward.
extern "C" __global__ void forward(const float* x, const float* weight, float* y,
                                   float* inverse_rms, int C) {
    const long long row = (long long)blockIdx.x * C;
    float squares = 0;
    for (int c = threadIdx.x; c < C; c += THREADS) squares += x[row + c] * x[row + c];
    const float inverse = rsqrtf(block_sum(squares) / C + EPS);
    for (int c = threadIdx.x; c < C; c += THREADS) y[row + c] = x[row + c] * inverse * weight[c];
    if (threadIdx.x == 0) inverse_rms[blockIdx.x] = inverse;
}

// dy, dx (rows,C); dweight (C) is added to.
extern "C" __global__ void backward(const float* dy, const float* x, const float* weight,
                                    const float* inverse_rms, float* dx, float* dweight, int C) {
    const long long row = (long long)blockIdx.x * C;
    const float inverse = inverse_rms[blockIdx.x];
    float along = 0;
    for (int c = threadIdx.x; c < C; c += THREADS) along += dy[row + c] * weight[c] * x[row + c];
    const float stretch = block_sum(along) * inverse / C;
    for (int c = threadIdx.x; c < C; c += THREADS) {
        const float unit = x[row + c] * inverse;
        dx[row + c] = (dy[row + c] * weight[c] - stretch * unit) * inverse;
        atomicAdd(dweight + c, dy[row + c] * unit);
    }
}
