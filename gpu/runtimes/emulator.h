// Just enough CUDA to run the kernels on a CPU. It is put before a kernel's source.
//
// Blocks run one after another. A block's threads are fibers, which yield at barriers and warp
// operations. One warp runs as far as it can before the next starts, and every other block takes
// its warps and lanes in reverse, so a missing barrier gives a wrong result.
#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <utility>
#include <vector>

#define EMULATED
#define __global__ __attribute__((visibility("hidden")))
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)
#define __expf expf
#define __logf logf
#define __popc __builtin_popcount

struct Index {
  unsigned x, y;
};
static Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

enum State { READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER, DONE };

struct Thread {
  jmp_buf context;
  std::vector<char> stack;
  State state;
  unsigned exchanges;
  bool vote;
  std::vector<std::pair<void*, const void*>> copies;  // asynchronous ones, not yet waited for
};

constexpr int MAX_BLOCK = 1024, STACK_BYTES = 1 << 16;
static Thread threads[MAX_BLOCK];
static int started;
static jmp_buf scheduler;
static void (*kernel)(void**);
static void** arguments;
static bool block_vote;
static const char* fault;
static std::vector<char> shared;

static Thread& thread() { return threads[threadIdx.x]; }

static __attribute__((noinline)) void yield(State state) {
  thread().state = state;
  if (!_setjmp(thread().context)) _longjmp(scheduler, 1);
}

static __attribute__((noinline)) void resume(int index) {
  threadIdx.x = index;
  if (!_setjmp(scheduler)) _longjmp(thread().context, 1);
}

static void fiber() {
  for (;;) yield(DONE), kernel(arguments);
}

// ucontext only sets up the stacks: its own switch makes a system call, and _longjmp does not.
static void start_fibers(int count) {
  static ucontext_t context;
  for (; started < count; ++started) {
    threads[started].stack.resize(STACK_BYTES);
    threads[started].copies.clear();
    getcontext(&context);
    context.uc_stack.ss_sp = threads[started].stack.data();
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, fiber, 0);
    threadIdx.x = started;
    if (!_setjmp(scheduler)) setcontext(&context);
  }
}

// Runs a warp until each lane has ended or stands at a block barrier.
static void run_warp(Thread* lanes, bool reversed) {
  while (!fault) {
    int waiting = 0;
    for (int i = 0; i < 32; ++i) {
      Thread* lane = lanes + (reversed ? 31 - i : i);
      if (lane->state == READY) resume(lane - threads);
      waiting += lane->state == AT_WARP_BARRIER;
    }
    if (waiting == 0) return;
    if (waiting < 32) fault = "only some lanes reached a warp operation";
    for (int i = 0; i < 32; ++i) lanes[i].state = READY;
  }
}

static void run_block(bool reversed) {
  int count = blockDim.x;
  memset(shared.data(), 0xff, shared.size());  // NaN
  for (int i = 0; i < count; ++i) threads[i].state = READY, threads[i].exchanges = 0;
  for (bool running = true; running && !fault;) {
    for (int i = 0; i < count; i += 32)
      run_warp(threads + (reversed ? count - 32 - i : i), reversed);
    running = block_vote = false;
    for (Thread* t = threads; t < threads + count; ++t)
      if (t->state == AT_BLOCK_BARRIER) t->state = READY, running = true, block_vote |= t->vote;
  }
}

// Every lane gives a value and gets all 32. Two buffers, since a lane may be one exchange ahead.
template <typename Value>
const Value* exchange(Value value) {
  static Value buffers[2][32];
  Value* lanes = buffers[thread().exchanges++ % 2];
  lanes[threadIdx.x % 32] = value;
  yield(AT_WARP_BARRIER);
  return lanes;
}

// The m16n8 tensor-core product. `times` multiplies one register of a by one of b.
template <typename F>
void mma(float* d, const unsigned (&a)[4], unsigned b0, unsigned b1, F times) {
  struct Fragments {
    unsigned a[4], b[2];
  };
  auto lanes = exchange(Fragments{{a[0], a[1], a[2], a[3]}, {b0, b1}});
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int e = 0; e < 4; ++e)
    for (int k = 0; k < 8; ++k)
      d[e] += times(lanes[4 * g + k % 4].a[e / 2 + k / 4 * 2],
                    lanes[4 * (2 * t + e % 2) + k % 4].b[k / 4]);
}

static void* dynamic_shared(size_t bytes) {
  if (bytes > shared.size()) fault = "too little dynamic shared memory", shared.resize(bytes);
  return shared.data();
}

template <typename... Parameters, size_t... I>
void call(void (*function)(Parameters...), void** values, std::index_sequence<I...>) {
  function(*static_cast<Parameters*>(values[I])...);
}

template <typename... Parameters>
void call(void (*function)(Parameters...), void** values) {
  call(function, values, std::index_sequence_for<Parameters...>());
}

// Returns what went wrong, or null.
static const char* launch(void (*entry)(void**), void** values, Index grid, int block, int bytes) {
  if (block < 32 || block > MAX_BLOCK || block % 32) return "a block is 1 to 32 whole warps";
  if (!grid.x || !grid.y || grid.y > 65535) return "the grid is outside CUDA's limits";
  kernel = entry, arguments = values, fault = nullptr;
  gridDim = grid, blockDim = {unsigned(block), 1};
  shared.resize(bytes);
  start_fibers(block);
  for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y)
    for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) run_block(blockIdx.x % 2);
  if (fault) started = 0;  // the fibers stopped in mid-kernel
  return fault;
}

}  // namespace emulator

#define EXPORT_KERNEL(name)                                                                    \
  extern "C" __attribute__((visibility("default"))) const char* launch_##name(                 \
      void** values, unsigned grid_x, unsigned grid_y, int block, int shared_bytes) {          \
    auto entry = [](void** values) { emulator::call(name, values); };                          \
    return emulator::launch(entry, values, {grid_x, grid_y}, block, shared_bytes);             \
  }

static int __syncthreads_or(int vote) {
  emulator::thread().vote = vote;
  emulator::yield(emulator::AT_BLOCK_BARRIER);
  return emulator::block_vote;
}
static void __syncthreads() { __syncthreads_or(0); }
static void __syncwarp() { emulator::yield(emulator::AT_WARP_BARRIER); }

static float __shfl_sync(unsigned, float x, int lane) { return emulator::exchange(x)[lane % 32]; }
static float __shfl_xor_sync(unsigned mask, float x, int bits) {
  return __shfl_sync(mask, x, threadIdx.x % 32 ^ bits);
}
static float __shfl_up_sync(unsigned mask, float x, int distance) {
  int lane = threadIdx.x % 32;
  return __shfl_sync(mask, x, lane < distance ? lane : lane - distance);
}
static unsigned __ballot_sync(unsigned, int vote) {
  const int* votes = emulator::exchange(vote);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(votes[lane] != 0) << lane;
  return bits;
}

template <typename To, typename From>
To bits_as(From x) {
  To result;
  memcpy(&result, &x, sizeof result);
  return result;
}
static float __uint_as_float(unsigned x) { return bits_as<float>(x); }
static unsigned __float_as_uint(float x) { return bits_as<unsigned>(x); }

static float __fdividef(float x, float y) { return x / y; }
static float __fmul_rn(float x, float y) {
  volatile float product = x * y;  // never fused with an addition
  return product;
}
static float rsqrtf(float x) { return 1 / sqrtf(x); }
static void atomicAdd(float* to, float x) { *to += x; }
template <typename Number>
Number min(Number x, Number y) {
  return y < x ? y : x;
}
