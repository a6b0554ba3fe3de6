// The inline PTX for all GPUs; hopper_ptx.cuh has the rest. Each wrapper also holds the plain C++
// twin that the emulator runs.
//
// Warp-wide instructions spread an 8x8 matrix over the lanes: lane 4g + t holds row g,
// columns 2t and 2t + 1.
#pragma once

#define DEVICE __device__ __forceinline__

// The architecture whose instructions the source may use. The portable path sets it to sm_80's.
#ifndef SOURCE_ARCH
#define SOURCE_ARCH __CUDA_ARCH__
#endif

using i64 = long long;
using u64 = unsigned long long;
using u32 = unsigned;
using u8 = unsigned char;

constexpr u32 ALL_LANES = 0xffffffff;

DEVICE int lane_index() { return threadIdx.x % 32; }
DEVICE int warp_index() { return threadIdx.x / 32; }

DEVICE float low_bf16(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float high_bf16(u32 pair) { return __uint_as_float(pair & 0xffff0000); }

// Rounds two floats to bfloat16, ties to even.
DEVICE u32 pack_bf16(float low, float high) {
#ifndef EMULATED
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  auto nearest = [](float x) {
    u32 bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return nearest(low) | nearest(high) << 16;
#endif
}

// d (16x8) += a (16x16) b (16x8), on bfloat16 pairs.
DEVICE void mma_bf16(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
#ifndef EMULATED
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
  emulator::mma(d, a, b0, b1, [](emulator::Bits x, emulator::Bits y) {
    using emulator::Square;
    return Square(x << 16) * Square(y << 16) + Square(x & 0xffff0000) * Square(y & 0xffff0000);
  });
#endif
}

// d (16x8) += a (16x8) b (8x8), on tf32: floats whose last 13 bits are not read.
DEVICE void mma_tf32(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
#ifndef EMULATED
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
  emulator::mma(d, a, b0, b1, [](emulator::Bits x, emulator::Bits y) {
    return emulator::Square(x & 0xffffe000) * emulator::Square(y & 0xffffe000);
  });
#endif
}

// Transposes an 8x8 matrix of 16-bit values.
DEVICE u32 movmatrix(u32 pair) {
#ifndef EMULATED
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
#else
  const u32* lanes = emulator::exchange(pair);
  int g = lane_index() / 4, t = lane_index() % 4;
  auto element = [&](int row) { return lanes[4 * row + g / 2] >> 16 * (g % 2) & 0xffff; };
  return element(2 * t) | element(2 * t + 1) << 16;
#endif
}

// Loads four 8x8 matrices of 16-bit values from shared memory.
// Lane 8m + r passes the address of row r of matrix m.
template <bool TRANSPOSE>
DEVICE void ldmatrix(u32 (&out)[4], const void* row) {
#ifndef EMULATED
  u32 address = __cvta_generic_to_shared(row);
  if constexpr (TRANSPOSE)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(address)
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(address)
                 : "memory");
#else
  auto rows = emulator::exchange(static_cast<const unsigned short*>(row));
  int g = lane_index() / 4, t = lane_index() % 4;
  for (int m = 0; m < 4; ++m) {
    auto element = [&](int column) -> u32 {
      return TRANSPOSE ? rows[8 * m + column][g] : rows[8 * m + g][column];
    };
    out[m] = element(2 * t) | element(2 * t + 1) << 16;
  }
#endif
}

// The reverse of ldmatrix. Only Hopper and later GPUs have it.
#if SOURCE_ARCH >= 900
#define HAS_STMATRIX
#endif
template <bool TRANSPOSE>
DEVICE void stmatrix(void* row, u32 a, u32 b, u32 c, u32 d) {
#ifndef EMULATED
  u32 address = __cvta_generic_to_shared(row);
  if constexpr (TRANSPOSE)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(address), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(address), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
#else
  static_assert(!TRANSPOSE, "the emulator takes the portable way to transpose");
  auto rows = emulator::exchange(static_cast<u32*>(row));
  u32 pairs[4] = {a, b, c, d};
  for (int m = 0; m < 4; ++m) rows[8 * m + lane_index() / 4][lane_index() % 4] = pairs[m];
#endif
}

// Starts copying 16 bytes from global to shared memory, or zeros if the source is not `valid`.
DEVICE void copy_async(void* to, const void* from, bool valid) {
#ifndef EMULATED
  u32 address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
#else
  emulator::thread().copies.push_back({to, valid ? from : nullptr, 16});
#endif
}

// The same for 4 bytes.
DEVICE void copy_word_async(void* to, const void* from) {
#ifndef EMULATED
  u32 address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address), "l"(from) : "memory");
#else
  emulator::thread().copies.push_back({to, from, 4});
#endif
}

// Waits for this thread's copies. Other threads see them after the next barrier.
DEVICE void wait_for_copies() {
#ifndef EMULATED
  asm volatile("cp.async.wait_all;" ::: "memory");
#else
  emulator::commit_copies_and_wait(0);
#endif
}

// Ends a group of this thread's copies, and waits for all but the last PENDING groups.
template <int PENDING>
DEVICE void commit_copies_and_wait() {
#ifndef EMULATED
  asm volatile("cp.async.commit_group; cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#else
  emulator::commit_copies_and_wait(PENDING);
#endif
}

// Starts bringing this address's 128-byte line into the L2 cache. NVRTC 12.9 crashes on some
// prefetches for Blackwell, so there it does nothing, even on the portable path.
DEVICE void prefetch(const void* address) {
#ifndef EMULATED
#if __CUDA_ARCH__ < 1000 || __CUDACC_VER_MAJOR__ >= 13
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
#else
  *static_cast<const volatile char*>(address);  // so that a bad address faults
#endif
}

// Programmatic dependent launch. In a chained graph, a kernel that calls this may start while the
// earlier ones still run, and lets the next do so. Until it returns, the kernel may write nothing,
// and read nothing that an earlier such kernel writes. No block may leave without the call.
DEVICE void wait_for_earlier_kernels() {
#if !defined(EMULATED) && SOURCE_ARCH >= 900
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

// Named barrier `id`, from 1 to 15, completes when `threads` threads have arrived, in whole warps.
// Those that WAIT for that then see what all of them wrote before.
template <bool WAIT>
DEVICE void named_barrier(int id, int threads) {
#ifndef EMULATED
  if constexpr (WAIT) asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
  else asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
#else
  emulator::named_barrier(id, threads, WAIT);
#endif
}

// The block's dynamic shared memory. Stops the kernel if the launcher gave too little.
template <typename Layout>
DEVICE Layout& dynamic_shared() {
#ifndef EMULATED
  extern __shared__ __align__(16) char memory[];
  u32 bytes;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
  if (bytes < sizeof(Layout)) __trap();
  return *reinterpret_cast<Layout*>(memory);
#else
  return *static_cast<Layout*>(emulator::dynamic_shared(sizeof(Layout)));
#endif
}
