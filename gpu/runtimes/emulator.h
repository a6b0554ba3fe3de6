// Just enough CUDA to run the kernels on a CPU. It is put before a kernel's source.
//
// Blocks run one after another. A block's threads are fibers, which yield at barriers and warp
// operations. One warp runs as far as it can before the next starts, and a block takes its warps
// and lanes either forwards or in reverse, so a missing barrier gives a wrong result.
//
// Only C's headers are used: C++'s would take longer to compile than most kernels do.
#include <math.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/syscall.h>
#endif

#define EMULATED
#define __global__ __attribute__((visibility("hidden")))
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)
#define __expf expf
#define __logf logf
#define __popc __builtin_popcount
#define __ffs __builtin_ffs

struct Index {
  unsigned x, y;
};
static Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

enum State {
  READY, AT_WARP_BARRIER, AT_NAMED_BARRIER, AT_BLOCK_BARRIER, POLLING, GIVING_WAY, DONE
};

constexpr int MAX_BLOCK = 1024, STACK_BYTES = 1 << 16, MAX_COPIES = 256, MAX_ARRAYS = 64;

// The fields of `Setup` in emulated.py.
struct Setup {
  void** values;
  char* shared;
  Index grid, first;  // blocks before the first are left out
  int block, shared_bytes, order, patience_s;
};

static Setup setup;
static void (*kernel)(void**);
static jmp_buf scheduler, escape;
static const char* volatile fault;

// Abandons the launch.
[[noreturn]] static void stop(const char* reason) { fault = reason, _longjmp(escape, 1); }

template <typename Item, int CAPACITY>
struct List {
  int count;
  Item items[CAPACITY];

  Item* begin() { return items; }
  Item* end() { return items + count; }
  void clear() { count = 0; }
  void push_back(Item item) {
    if (count == CAPACITY) stop("too many copies or wgmmas are in flight, or arrays shared");
    items[count++] = item;
  }
};

// An asynchronous copy.
struct Copy {
  void* to;
  const void* from;
  size_t bytes;
  int commits;  // since it began

  Copy() = default;
  Copy(void* to, const void* from, size_t bytes) : to(to), from(from), bytes(bytes), commits(0) {
    if ((size_t(to) | size_t(from)) % bytes) stop("a misaligned access");
  }
};

struct Thread {
  jmp_buf context;
  char* stack;
  State state;
  unsigned exchanges;
  bool vote;
  int barrier;  // the named one that it waits for
  List<Copy, MAX_COPIES> copies;  // not yet waited for
};

struct Bytes {
  void* begin;
  size_t count;
};

static Thread threads[MAX_BLOCK];
static int started;
static int direction;  // from one lane to the next: 1 or -1
static bool block_vote;
static bool signalled;  // something has happened that a polling thread may be waiting for
static unsigned long long blocks_begun;
static List<Bytes, MAX_ARRAYS> shared_arrays;
static volatile sig_atomic_t progressed;  // a block has begun since the watchdog last looked

static Thread& thread() { return threads[threadIdx.x]; }

static void commit_copies_and_wait(int pending) {
  auto& copies = thread().copies;
  int kept = 0;
  for (Copy copy : copies) {
    if (++copy.commits <= pending) copies.items[kept++] = copy;
    else copy.from ? memcpy(copy.to, copy.from, copy.bytes) : memset(copy.to, 0, copy.bytes);
  }
  copies.count = kept;
}

// At a warp operation a lane wakes the next one itself, which halves the switches.
static __attribute__((noinline)) void yield(State state) {
  thread().state = state;
  if (_setjmp(thread().context)) return;
  unsigned next = threadIdx.x + direction;
  if (state != AT_WARP_BARRIER || next / 32 != threadIdx.x / 32 || threads[next].state != READY)
    _longjmp(scheduler, 1);
  threadIdx.x = next;
  _longjmp(thread().context, 1);
}

static __attribute__((noinline)) void resume(int index) {
  threadIdx.x = index;
  if (!_setjmp(scheduler)) _longjmp(thread().context, 1);
}

static void fiber() {
  for (;;) {
    yield(DONE), kernel(setup.values);
    if (thread().copies.count) stop("a thread ends while its copies are in flight");
  }
}

// ucontext only sets up the stacks: its own switch makes a system call, and _longjmp does not.
static void start_fibers(int count) {
  static ucontext_t context;
  for (; started < count; ++started) {
    if (!threads[started].stack) threads[started].stack = static_cast<char*>(malloc(STACK_BYTES));
    getcontext(&context);
    context.uc_stack.ss_sp = threads[started].stack;
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, fiber, 0);
    threadIdx.x = started;
    if (!_setjmp(scheduler)) setcontext(&context);
  }
}

// Runs a warp until each lane has ended or waits for another warp.
static void run_warp(Thread* lanes, bool reversed) {
  for (;;) {
    int waiting = 0, polling = 0;
    for (int i = 0; i < 32; ++i) {
      Thread* lane = lanes + (reversed ? 31 - i : i);
      if (lane->state == READY) resume(lane - threads);
      if (lane->state == GIVING_WAY) return;
      waiting += lane->state == AT_WARP_BARRIER, polling += lane->state == POLLING;
    }
    if (waiting == 0 || polling) return;
    if (waiting < 32) stop("only some lanes reached a warp operation");
    for (int i = 0; i < 32; ++i) lanes[i].state = READY;
  }
}

struct NamedBarrier {
  int arrived, expected;
};
static NamedBarrier named_barriers[16];

static void named_barrier(int id, int count, bool waits) {
  if (id < 1 || id > 15) stop("a named barrier's number is not from 1 to 15");
  named_barriers[id].expected = count, thread().barrier = id;
  if (++named_barriers[id].arrived > count) stop("too many threads arrive at a barrier");
  if (waits) yield(AT_NAMED_BARRIER);
}

// Wakes the threads of all complete named barriers, and says whether there were any.
static bool release_named_barriers() {
  bool any = false;
  for (NamedBarrier& barrier : named_barriers) {
    if (!barrier.arrived || barrier.arrived < barrier.expected) continue;
    barrier = {}, any = true;
    for (Thread* t = threads; t < threads + blockDim.x; ++t)
      if (t->state == AT_NAMED_BARRIER && named_barriers + t->barrier == &barrier) t->state = READY;
  }
  return any;
}

static bool has_transfers;  // emulator_hopper.h's copies, which belong to no thread

static void run_block(bool reversed) {
  int count = blockDim.x;
  progressed = true, has_transfers = false, ++blocks_begun, direction = reversed ? -1 : 1;
  memset(setup.shared, 0xff, setup.shared_bytes);  // NaN
  memset(named_barriers, 0, sizeof named_barriers);
  for (Bytes array : shared_arrays) memset(array.begin, 0xff, array.count);
  for (Thread* t = threads; t < threads + count; ++t)
    t->state = READY, t->exchanges = 0, t->copies.clear();
  for (bool running = true; running;) {
    for (bool polling = true; polling;) {
      signalled = polling = false;
      // After a named barrier the first warps go on first, and get as far ahead as they can.
      for (int i = 0; i < count; i = release_named_barriers() ? 0 : i + 32)
        run_warp(threads + (reversed ? count - 32 - i : i), reversed);
      for (Thread* t = threads; t < threads + count; ++t)
        if (t->state == POLLING || t->state == GIVING_WAY) t->state = READY, polling = true;
      if (polling && !signalled) stop("a barrier is waited for in vain");
    }
    for (NamedBarrier barrier : named_barriers)
      if (barrier.arrived) stop("a named barrier is never completed");
    running = block_vote = false;
    for (Thread* t = threads; t < threads + count; ++t)
      if (t->state == AT_BLOCK_BARRIER) t->state = READY, running = true, block_vote |= t->vote;
  }
  if (has_transfers) stop("a block ends while its copies are in flight");
}

// Every lane gives a value and gets all 32. Two buffers, since a lane may be one exchange ahead.
template <typename Value>
const Value* exchange(Value value, unsigned mask = ~0u) {
  if (mask != ~0u) stop("a warp operation's mask leaves out lanes that take part");
  static Value buffers[MAX_BLOCK / 32][2][32];
  Value* lanes = buffers[threadIdx.x / 32][thread().exchanges++ % 2];
  lanes[threadIdx.x % 32] = value;
  yield(AT_WARP_BARRIER);
  return lanes;
}

// What a lane holds of an mma's result: two rows by two columns, in the order of `d`.
using Square = float __attribute__((vector_size(16)));
using Bits = unsigned __attribute__((vector_size(16)));

// Widens the E4M3 code in the low byte of each of four.
static Square from_e4m3(Bits codes) {
  Bits magnitude = codes & 0x7f, sign = (codes & 0x80) << 24;
  Square normal = Square((magnitude << 20) + (120 << 23));
  Square value = magnitude < 8 ? 2 * normal - 0x1p-6f : normal;
  return Square(Bits(value) | sign | Bits(magnitude == 0x7f));
}

// The dot products of four pairs of registers, of four E4M3 codes each.
static Square dot_e4m3(Bits x, Bits y) {
  Square total{};
  for (int shift = 0; shift < 32; shift += 8)
    total += from_e4m3(x >> shift) * from_e4m3(y >> shift);
  return total;
}

static unsigned to_e4m3(float x) {
  float magnitude = fminf(fabsf(x), 448);
  int exponent = ilogbf(fmaxf(magnitude, 0x1p-6f));
  unsigned code = 8 * (exponent + 6) + int(rintf(ldexpf(magnitude, 3 - exponent)));
  return x != x ? 0x7f : code | (signbit(x) ? 0x80 : 0);
}

// The m16n8 tensor-core matmul. `times` multiplies registers of a by those of b, four at once.
// Inlined, it would be most of what there is to compile.
template <typename F>
__attribute__((noinline)) void mma(float* d, const unsigned (&a)[4], unsigned b0, unsigned b1,
                                   F times) {
  // A lane spreads its registers to the places of a Square in which they will be needed.
  struct Fragments {
    Bits a[2], b[2];
  };
  static const Bits COLUMNS[2] = {{~0u, 0, ~0u, 0}, {0, ~0u, 0, ~0u}};
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  auto lanes = exchange(Fragments{{{a[0], a[0], a[1], a[1]}, {a[2], a[2], a[3], a[3]}},
                                  {b0 & COLUMNS[g % 2], b1 & COLUMNS[g % 2]}});
  const Fragments *rows = lanes + 4 * g, *left = lanes + 8 * t, *right = left + 4;
  Square total;
  memcpy(&total, d, sizeof total);
  for (int half = 0; half < 2; ++half)
    for (int k = 0; k < 4; ++k) total += times(rows[k].a[half], left[k].b[half] | right[k].b[half]);
  memcpy(d, &total, sizeof total);
}

static void* dynamic_shared(size_t bytes) {
  if (bytes > size_t(setup.shared_bytes)) stop("too little dynamic shared memory");
  return setup.shared;
}

// Called once for each `__shared__` variable, so that no block finds an earlier one's values in it.
template <typename Array>
bool share(Array& array) {
  shared_arrays.push_back({&array, sizeof array});
  return memset(&array, 0xff, sizeof array);
}

// A GPU refuses a misaligned access, which most CPUs forgive. Every wide one goes through a cast.
template <typename Pointer, typename From>
Pointer aligned_cast(From* address) {
  if (size_t(address) % __alignof__(*Pointer())) stop("a misaligned access");
  return reinterpret_cast<Pointer>(address);
}

template <typename... Parameters>
struct Call {
  Call(void (*function)(Parameters...), Parameters... values) { function(values...); }
};

template <typename... Parameters>
void call(void (*function)(Parameters...), void** values) {
  Call<Parameters...>{function, *static_cast<Parameters*>(*values++)...};  // braces keep the order
}

// While a kernel runs, what would kill or hang the process ends the launch instead.
class Watch {
  static constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGVTALRM};
  static inline pthread_t launcher;
  struct sigaction earlier[sizeof SIGNALS / sizeof(int)];

  static void handle(int number) {
    if (!pthread_equal(pthread_self(), launcher)) return void(signal(number, SIG_DFL));
    if (number == SIGFPE) stop("an integer division by zero");
    if (number == SIGILL || number == SIGTRAP) stop("an index outside an array");
    if (number != SIGVTALRM) stop("an access outside its tensors");
    if (!progressed) stop("a block does not end");
    progressed = false;
  }

#ifdef __linux__
  timer_t timer;
  bool timed;

  // It counts this thread's own time, so a busy machine raises no false alarm.
  void start_watchdog() {
    sigevent event{};
    event.sigev_notify = SIGEV_THREAD_ID, event.sigev_signo = SIGVTALRM;
    event._sigev_un._tid = syscall(SYS_gettid);
    itimerspec period{{setup.patience_s, 0}, {setup.patience_s, 0}};
    timed = !timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &timer);
    if (timed) timer_settime(timer, 0, &period, nullptr);
  }
  void stop_watchdog() {
    if (timed) timer_delete(timer);
  }
#else
  void start_watchdog() {}
  void stop_watchdog() {}
#endif

 public:
  Watch() {
    struct sigaction action{}, *saved = earlier;
    action.sa_handler = handle, action.sa_flags = SA_NODEFER;  // the handler does not return
    launcher = pthread_self(), progressed = true;
    for (int number : SIGNALS) sigaction(number, &action, saved++);
    start_watchdog();
  }

  ~Watch() {
    progressed = true;
    stop_watchdog();
    struct sigaction* saved = earlier;
    for (int number : SIGNALS) sigaction(number, saved++, nullptr);
  }
};

// Neighbouring blocks take opposite orders, and `setup.order` exchanges the two.
static __attribute__((noinline)) void run_grid() {
  if (_setjmp(escape)) return;
  start_fibers(blockDim.x);
  for (blockIdx.y = setup.first.y; blockIdx.y < gridDim.y; ++blockIdx.y)
    for (blockIdx.x = setup.first.x; blockIdx.x < gridDim.x; ++blockIdx.x)
      run_block((blockIdx.x + setup.order) % 2);
}

// Returns what went wrong, or null.
static const char* launch(void (*entry)(void**), int most_threads, Setup given) {
  int block = given.block;
  if (block < 32 || block > MAX_BLOCK || block % 32) return "a block is 1 to 32 whole warps";
  if (block > most_threads) return "a block has more threads than its launch bounds allow";
  setup = given, kernel = entry, fault = nullptr;
  gridDim = given.grid, blockDim = {unsigned(block), 1};
  if (int(gridDim.x) < 1 || !gridDim.y || gridDim.y > 65535)
    return "the grid is outside CUDA's limits";
  Watch watch;
  run_grid();
  if (fault) started = 0;  // the fibers stopped in mid-kernel
  return fault;
}

}  // namespace emulator

// The next launch starts its fibers anew.
extern "C" __attribute__((visibility("default"))) void free_stacks() {
  for (emulator::Thread& thread : emulator::threads) free(thread.stack), thread.stack = nullptr;
  emulator::started = 0;
}

#define reinterpret_cast emulator::aligned_cast

#define EXPORT_KERNEL(name, most_threads)                                        \
  extern "C" __attribute__((visibility("default"))) const char* launch_##name(   \
      const emulator::Setup* setup) {                                            \
    auto entry = [](void** values) { emulator::call(name, values); };            \
    return emulator::launch(entry, most_threads, *setup);                        \
  }

static int __syncthreads_or(int vote) {
  emulator::thread().vote = vote;
  emulator::yield(emulator::AT_BLOCK_BARRIER);
  return emulator::block_vote;
}
static void __syncthreads() { __syncthreads_or(0); }
static void __syncwarp() { emulator::yield(emulator::AT_WARP_BARRIER); }

template <typename Number>
Number __shfl_sync(unsigned mask, Number x, int lane) {
  return emulator::exchange(x, mask)[lane % 32];
}
template <typename Number>
Number __shfl_xor_sync(unsigned mask, Number x, int bits) {
  return __shfl_sync(mask, x, threadIdx.x % 32 ^ bits);
}
template <typename Number>
Number __shfl_up_sync(unsigned mask, Number x, int distance) {
  int lane = threadIdx.x % 32;
  return __shfl_sync(mask, x, lane < distance ? lane : lane - distance);
}
static unsigned __ballot_sync(unsigned mask, int vote) {
  const int* votes = emulator::exchange(vote, mask);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(votes[lane] != 0) << lane;
  return bits;
}
static bool __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote); }
static bool __all_sync(unsigned mask, int vote) { return !__ballot_sync(mask, !vote); }
static unsigned __match_any_sync(unsigned mask, int x) {
  const int* values = emulator::exchange(x, mask);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(values[lane] == x) << lane;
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
static int atomicAdd(int* to, int x) { return (*to += x) - x; }
template <typename Number>
Number min(Number x, Number y) {
  return y < x ? y : x;
}
