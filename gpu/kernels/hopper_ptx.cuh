// Hopper's inline PTX: mbarriers, TMA copies, clusters of two blocks, and wgmma (the matmul of a
// warpgroup of four warps). Each wrapper also holds the C++ twin that the emulator runs.
#pragma once
#include "ptx.cuh"

// TMA moves boxes of BOX x BOX 16-bit values. In shared memory a box is row-major with the 128-byte
// swizzle: the 16-byte chunk i of row r is stored at place i ^ (r % 8).
constexpr int BOX = 64, BOX_BYTES = 2 * BOX * BOX;
constexpr int CLUSTER = 2;

#ifndef EMULATED
// A CUtensorMap of a tensor (batches, rows, columns). Reads out of bounds give zeros.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// An mbarrier. A phase completes when all expected threads and all expected bytes have arrived.
struct Barrier {
  u64 opaque;
};

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
#else
using emulator::Barrier;
using emulator::TensorMap;
using emulator::shared_address;
#endif

// ---- Barriers ----

// `sync_cluster` or a block barrier must follow.
DEVICE void init_barrier(Barrier& barrier, int arrivals) {
#ifndef EMULATED
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;"
               ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
#else
  barrier.init(arrivals);
#endif
}

DEVICE void arrive(Barrier& barrier) {
#ifndef EMULATED
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];"
               ::"r"(shared_address(&barrier)) : "memory");
#else
  barrier.count(1, 0);
#endif
}

// Arrives once this thread's `copy_async`s have completed. It does not block.
DEVICE void arrive_after_copies(Barrier& barrier) {
#ifndef EMULATED
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"
               ::"r"(shared_address(&barrier)) : "memory");
#else
  wait_for_copies(), arrive(barrier);
#endif
}

DEVICE void arrive_expect_tx(Barrier& barrier, int bytes) {
#ifndef EMULATED
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               ::"r"(shared_address(&barrier)), "r"(bytes) : "memory");
#else
  barrier.count(1, -bytes);
#endif
}

// Blocks until `phase` has completed. That must be the current phase or the previous one.
DEVICE void wait(Barrier& barrier, u32 phase) {
#ifndef EMULATED
  asm volatile("{ .reg .pred ended;\n"
               "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
               "@!ended bra again; }" ::"r"(shared_address(&barrier)), "r"(phase % 2) : "memory");
#else
  barrier.wait(phase % 2);
#endif
}

// ---- TMA. One thread issues a copy, and its bytes are counted at the barrier. ----

DEVICE void tma_load(void* to, const TensorMap& map, int batch, int row, int column,
                     Barrier& barrier) {
#ifndef EMULATED
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
               "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(to)), "l"(&map),
               "r"(column), "r"(row), "r"(batch), "r"(shared_address(&barrier)) : "memory");
#else
  barrier.start({to, BOX_BYTES, nullptr, map, batch, row, column});
#endif
}

DEVICE void bulk_copy(void* to, const void* from, int bytes, Barrier& barrier) {
#ifndef EMULATED
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
               "[%0], [%1], %2, [%3];" ::"r"(shared_address(to)), "l"(from), "r"(bytes),
               "r"(shared_address(&barrier)) : "memory");
#else
  barrier.start({to, bytes, from});
#endif
}

// Starts storing a box, but for what lies outside the tensor.
DEVICE void tma_store(const TensorMap& map, int row, int column, const void* from) {
#ifndef EMULATED
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
               ::"l"(&map), "r"(column), "r"(row), "r"(0), "r"(shared_address(from)) : "memory");
#else
  emulator::stores.push_back({map, row, column, from});
#endif
}

// Waits until this thread's stores have read their boxes.
DEVICE void wait_for_tma_stores() {
#ifndef EMULATED
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
#else
  for (const auto& store : emulator::stores) store.land();
  emulator::stores.clear();
#endif
}

// Goes between a thread's reads of shared memory and the arrival that lets TMA overwrite it.
DEVICE void fence_async_proxy() {
#ifndef EMULATED
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// ---- Clusters. The emulator runs one block at a time, so there each is its own peer too. ----

// Whether this block issues `part` of a multicast load, which the two blocks split between them.
DEVICE bool copies_part(int part) {
#ifndef EMULATED
  return blockIdx.x % CLUSTER == part;
#else
  return true;
#endif
}

DEVICE void tma_load_multicast(void* to, const TensorMap& map, int row, int column,
                               Barrier& barrier) {
#ifndef EMULATED
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
               "l"(&map), "r"(column), "r"(row), "r"(0), "r"(shared_address(&barrier)),
               "h"((unsigned short)((1 << CLUSTER) - 1)) : "memory");
#else
  tma_load(to, map, 0, row, column, barrier);
#endif
}

// Arrives at the same barrier in `block` of the cluster.
DEVICE void arrive_remote(int block, Barrier& barrier) {
#ifndef EMULATED
  asm volatile("{ .reg .b32 theirs; mapa.shared::cluster.u32 theirs, %0, %1;\n"
               "mbarrier.arrive.shared::cluster.b64 _, [theirs]; }"
               ::"r"(shared_address(&barrier)), "r"(block) : "memory");
#else
  arrive(barrier);
#endif
}

DEVICE void sync_cluster() {
#ifndef EMULATED
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#else
  __syncthreads();
#endif
}

// ---- Warpgroups ----

// Sets the registers per thread: releases some, or with MORE takes another warpgroup's.
template <int COUNT, bool MORE>
DEVICE void set_registers() {
  static_assert(24 <= COUNT && COUNT <= 256 && COUNT % 8 == 0);
#ifndef EMULATED
  if constexpr (MORE) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
  else asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
#else
  emulator::set_registers(COUNT, MORE);
#endif
}

// wgmma is asynchronous. A group of them starts with this fence and ends with `wgmma_commit`. Its
// registers and shared memory must not be touched until `wgmma_wait` has covered it.
DEVICE void wgmma_fence() {
#ifndef EMULATED
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#else
  emulator::wgmmas().fenced = true;
#endif
}

DEVICE void wgmma_commit() {
#ifndef EMULATED
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
#else
  emulator::wgmmas().commit();
#endif
}

// Waits for all but the latest RUNNING groups.
template <int RUNNING>
DEVICE void wgmma_wait() {
#ifndef EMULATED
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING) : "memory");
#else
  emulator::wgmmas().finish(RUNNING);
#endif
}

// Keeps the compiler from moving any use of x across this point.
DEVICE void fence_operand(float& x) {
#ifndef EMULATED
  asm volatile("" : "+f"(x)::"memory");
#endif
}

DEVICE void fence_operand(u32& x) {
#ifndef EMULATED
  asm volatile("" : "+r"(x)::"memory");
#endif
}

// The low half of wgmma's descriptor of an operand in shared memory. The high half is the same for
// all boxes: 1,024 bytes from one group of 8 rows to the next, and the 128-byte swizzle.
DEVICE u32 descriptor(const void* corner, int bytes_to_next_box) {
  return (shared_address(corner) & 0x3ffff) / 16 | bytes_to_next_box / 16 << 16;
}

#define SUMS_8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                  "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define SUMS_32(i) SUMS_8(i), SUMS_8(i + 8), SUMS_8(i + 16), SUMS_8(i + 24)
#define TEN(tens) "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, %" \
                  #tens "5, %" #tens "6, %" #tens "7, %" #tens "8, %" #tens "9, "
#define THIRTY TEN() TEN(1) TEN(2)
#define SIXTY THIRTY TEN(3) TEN(4) TEN(5)
#define NAMES_32 THIRTY "%30, %31"
#define NAMES_64 SIXTY "%60, %61, %62, %63"
#define NAMES_128 SIXTY TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) \
                  "%120, %121, %122, %123, %124, %125, %126, %127"
#define DESCRIPTOR(name, low) ".reg .b64 " #name "; mov.b64 " #name ", {%" #low ", 0x40000040};\n"
#define WGMMA(n, b_low, adds) \
  DESCRIPTOR(b, b_low) ".reg .pred adds; setp.ne.b32 adds, %" #adds ", 0;\n" \
  "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 "

// d (64 x 2 COUNT) = a (64 x 16) b, or d += a b if `adds`. Each warp holds 16 rows of d, as Tiles.
// In shared memory a is row-major. b is row-major if B_BY_ROWS, and otherwise column-major.
template <bool B_BY_ROWS, int COUNT>
DEVICE void wgmma(float (&d)[COUNT], u32 a, u32 b, bool adds) {
  static_assert(COUNT == 32 || COUNT == 64 || COUNT == 128);
#ifndef EMULATED
  if constexpr (COUNT == 32)
    asm volatile("{" DESCRIPTOR(a, 32) WGMMA(64, 33, 34)
                 "{" NAMES_32 "}, a, b, adds, 1, 1, 0, %35; }"
                 : SUMS_32(0) : "r"(a), "r"(b), "r"(int(adds)), "n"(int(B_BY_ROWS)));
  else if constexpr (COUNT == 64)
    asm volatile("{" DESCRIPTOR(a, 64) WGMMA(128, 65, 66)
                 "{" NAMES_64 "}, a, b, adds, 1, 1, 0, %67; }"
                 : SUMS_32(0), SUMS_32(32) : "r"(a), "r"(b), "r"(int(adds)), "n"(int(B_BY_ROWS)));
  else
    asm volatile("{" DESCRIPTOR(a, 128) WGMMA(256, 129, 130)
                 "{" NAMES_128 "}, a, b, adds, 1, 1, 0, %131; }"
                 : SUMS_32(0), SUMS_32(32), SUMS_32(64), SUMS_32(96)
                 : "r"(a), "r"(b), "r"(int(adds)), "n"(int(B_BY_ROWS)));
#else
  emulator::wgmmas().start({d, COUNT, b, B_BY_ROWS, adds, a});
#endif
}

// The same with a in registers, as for `mma_bf16`.
template <bool B_BY_ROWS, int COUNT>
DEVICE void wgmma(float (&d)[COUNT], const u32 (&a)[4], u32 b, bool adds) {
  static_assert(COUNT == 32 || COUNT == 64 || COUNT == 128);
#ifndef EMULATED
  if constexpr (COUNT == 32)
    asm volatile("{" WGMMA(64, 36, 37) "{" NAMES_32 "}, {%32, %33, %34, %35}, b, adds, 1, 1, %38; }"
                 : SUMS_32(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b), "r"(int(adds)),
                   "n"(int(B_BY_ROWS)));
  else if constexpr (COUNT == 64)
    asm volatile("{" WGMMA(128, 68, 69)
                 "{" NAMES_64 "}, {%64, %65, %66, %67}, b, adds, 1, 1, %70; }"
                 : SUMS_32(0), SUMS_32(32) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b),
                   "r"(int(adds)), "n"(int(B_BY_ROWS)));
  else
    asm volatile("{" WGMMA(256, 132, 133)
                 "{" NAMES_128 "}, {%128, %129, %130, %131}, b, adds, 1, 1, %134; }"
                 : SUMS_32(0), SUMS_32(32), SUMS_32(64), SUMS_32(96)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b), "r"(int(adds)),
                   "n"(int(B_BY_ROWS)));
#else
  emulator::wgmmas().start({d, COUNT, b, B_BY_ROWS, adds}, a);
#endif
}

// `wgmma` on 32 inner indices of E4M3, for a column-major b. Two codes stand for each bfloat16.
DEVICE void wgmma_e4m3(float (&d)[64], u32 a, u32 b, bool adds) {
#ifndef EMULATED
  asm volatile("{" DESCRIPTOR(a, 64) DESCRIPTOR(b, 65)
               ".reg .pred adds; setp.ne.b32 adds, %66, 0;\n"
               "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 "
               "{" NAMES_64 "}, a, b, adds, 1, 1; }"
               : SUMS_32(0), SUMS_32(32) : "r"(a), "r"(b), "r"(int(adds)));
#else
  emulator::wgmmas().start({d, 64, b, false, adds, a, true});
#endif
}

// Adds to two floats in global memory, aligned as a pair, without waiting for their old values.
DEVICE void add_to(float* to, float first, float second) {
#ifndef EMULATED
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};"
               ::"l"(to), "f"(first), "f"(second) : "memory");
#else
  to[0] += first, to[1] += second;
#endif
}
