// MoBA on Hopper, for heads of 64 or 128: attention over the lists of moba_lists.cu.
// hopper_attention.cu gives each query's output and dq within its own block, and writes `stats`.
//
//   qkv, dqkv (B,T,3 H N); dy (B,T,H N); positions (B,T); stats: as in hopper_attention.cu
//   queries, firsts (B,H,length), starts (B,H,T / chunk + 1): the lists
//   tiles (H,B,capacity,2): the entries of each tile, at most ROWS of one list, or {0, 0}
//   parts (B,heads,length,N), part_lses (B,heads,length): a result for each entry
//
// The forward and dq take `heads` heads from `first_head` on, and get only those heads' `tiles`.
// TMA loads keys and values from `boxes`, which is qkv again. It cannot gather, so the producer's
// warps copy the queries' rows.
//
// Grid: any, since the kernels are persistent. Block: THREADS. Dynamic shared memory: `ListShared`,
// or `KeysShared` for dk and dv.
#include "hopper_attention_mainloop.cuh"

// The registers of a producer thread. Its spills would go to the L2 cache, and stall the consumers.
constexpr int GATHERING_REGISTERS = 56, KEYS_REGISTERS = N == BOX ? 72 : 56;

// The tokens of two heads that a pipeline holds, in 128 KB.
constexpr int RING_TOKENS = (64 << 10) / (N * sizeof(real));

// Cuts a head's lists into tiles, and leaves the rest empty. Grid: H B. Block: 32 threads.
// It also zeroes `taken`, the count of the dk/dv kernel's jobs.
extern "C" __global__ void hopper_moba_tiles(
    const int* starts, int* tiles, int* taken, int B, int H, int slots, int capacity) {
  starts += (i64(blockIdx.x % B) * H + blockIdx.x / B) * (slots + 1);
  Span* own = reinterpret_cast<Span*>(tiles) + i64(blockIdx.x) * capacity;
  int used = 0;
  for (int slot = lane_index(); slot - lane_index() < slots; slot += 32) {
    int begin = starts[min(slot, slots)], end = starts[min(slot + 1, slots)];
    int count = (end - begin + ROWS - 1) / ROWS, through = count;  // becomes an inclusive scan
    for (int distance = 1; distance < 32; distance *= 2) {
      int earlier = __shfl_up_sync(ALL_LANES, through, distance);
      if (lane_index() >= distance) through += earlier;
    }
    for (int i = used + through - count; begin < end; begin += ROWS)
      own[i++] = {begin, min(begin + ROWS, end)};
    used += __shfl_sync(ALL_LANES, through, 31);
  }
  for (int i = used + lane_index(); i < capacity; i += 32) own[i] = {0, 0};
  *taken = 0;
}

// A head in global memory, whose tokens are `width` apart, and the first row that it fills.
struct Source {
  const real* head;
  int width, top;
};

// Starts copying each lane's `token` of each source into 32 rows of a tile.
template <int COUNT>
DEVICE void gather(HeadTile& tile, int token, const Source (&sources)[COUNT]) {
  constexpr int LANES = N / RUN;  // which copy one row
  int row = lane_index() / LANES, channel = lane_index() % LANES * RUN;
#pragma unroll 1  // or the addresses would not fit in the producer's registers
  for (int eight = 0; eight < 32; eight += 8) {
#pragma unroll
    for (int down = 0; down < 8; down += 32 / LANES) {
      u32 theirs = __shfl_sync(ALL_LANES, token, eight + row + down);
#pragma unroll
      for (auto [head, width, top] : sources) {
        const char* from = (const char*)(head + channel) + u64(theirs) * u32(width * sizeof(real));
        copy_async(tile.at(row + down, channel) + (top + eight) * BOX, from, true);
      }
    }
  }
}

// Hands a stage that this warp has gathered to the consumers.
DEVICE void publish(Barrier& full) {
  wait_for_copies();
  fence_async_proxy();
  __syncwarp();  // every lane's copies have arrived
  if (lane_index() == 0) arrive(full);
}

// ---- Rows are entries of the lists ----

// A persistent tile scheduler. All tiles cost the same, so the blocks take them in turn.
struct ListJobs {
  const Span* tiles;
  int B, H, first_head, heads, length, capacity;
  u32 number = blockIdx.x;
  Span entries, upcoming = tile();  // loaded a job ahead
  int row, head;

  DEVICE bool next() {
    while (number < count()) {
      entries = {warp_uniform(upcoming.begin), warp_uniform(upcoming.end)};
      row = number / capacity % B, head = first_head + number / capacity / B;
      number += gridDim.x;
      upcoming = tile();
      if (entries.end != 0) return true;
    }
    return false;
  }

  // The offsets of the job's row i in the lists, where it is clamped to the last, and in `parts`.
  DEVICE i64 entry(int i) const {
    return (i64(row) * H + head) * length + min(entries.begin + i, entries.end - 1);
  }
  DEVICE i64 part(int i) const {
    return (i64(row) * heads + head - first_head) * length + entries.begin + i;
  }

  DEVICE void write_lse(float* part_lses, PerRow lse) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      int i = warp_row() + row_of(2 * r);
      if (i < entries.end - entries.begin && column_of(0) == 0) part_lses[part(i)] = lse[r];
    }
  }

  DEVICE void write(HeadTile& through, const RegTile<PADDED>& x, real* parts) const {
    write_rows(through, x, parts + part(0) * N, N, entries.end - entries.begin);
  }

 private:
  DEVICE u32 count() const { return u32(heads) * B * capacity; }
  DEVICE Span tile() const { return tiles[min(number, count() - 1)]; }
};

// The pipeline carries keys and values, and `own` the gathered rows. Warp 0 fills the former.
// Warps 1 and 2 fill a stage of the latter each, so that neither waits for the other's copies.
template <int STEP>
struct ListShared : Shared<RING_TOKENS / STEP, 2, STEP> {
  HeadTile gathered[2];

  // A float for each row of item m.
  DEVICE float* row_stats(u32 m) { return &this->stats[m % 2][0][0]; }

  // Loads item m: the job's rows of a head. also(i, token) may start a further copy for row i.
  template <typename F>
  DEVICE void gather_rows(u32 m, const ListJobs& job, const int* queries, const real* head,
                          int width, F also) {
    int tokens[ROWS / 32];
#pragma unroll
    for (int i = 0; i < ROWS / 32; ++i) tokens[i] = queries[job.entry(32 * i + lane_index())];
    Barrier& full = this->own.wait_empty(m);
#pragma unroll
    for (int i = 0; i < ROWS / 32; ++i) {
      gather(gathered[m % 2], tokens[i], {Source{head, width, 32 * i}});
      also(32 * i + lane_index(), tokens[i]);
    }
    publish(full);
  }
};

// The gathered rows are the queries.
extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_moba_forward(
    const __grid_constant__ TensorMap boxes, const real* qkv, const int* queries, const int* firsts,
    const int* tiles, real* parts, float* part_lses,
    int B, int T, int H, int first_head, int heads, int length, int capacity, int chunk) {
  auto& shared = init_shared<ListShared<BOX>>();
  ListJobs job{reinterpret_cast<const Span*>(tiles), B, H, first_head, heads, length, capacity};
  int last = (chunk - 1) / ROWS * ROWS;  // the start of a block's last stage of keys
  u32 n = 0;
  if (warpgroup() == 0) {
    take_registers<true, GATHERING_REGISTERS>();
    int warp = warp_uniform(warp_index());
    if (warp == 0) {
      while (job.next()) {
        if (lane_index() > 0) continue;
#pragma unroll 1
        for (int block = firsts[job.entry(0)], key = block + last; key >= block; key -= ROWS) {
          shared.fill(n++, boxes, job, key, (H + job.head) * N);
          shared.fill(n++, boxes, job, key, (2 * H + job.head) * N);
        }
      }
    } else if (warp == 1 || warp == 2) {
      for (u32 m = 0; job.next(); ++m) {
        const real* q = qkv + (i64(job.row) * T * 3 * H + job.head) * N;
        if (m % 2 == warp - 1)
          shared.gather_rows(m, job, queries, q, 3 * H * N, [](int, int) {});
      }
    }
    return;
  }

  take_registers<false, GATHERING_REGISTERS>();
  ForwardOrder order;
  for (u32 m = 0; job.next(); ++m) {
    Operands<N> q = shared.gathered[shared.own.wait_full(m)];
    shared.own.release(m);
    OnlineSoftmax softmax{{{0, chunk}, {0, chunk}}};
    job.write(shared.results, attend(shared, n, order, q, softmax, last, 0, part_lses, job), parts);
  }
  order.finish();
}

// The gathered rows are the queries with their lse, and then their dy with their delta.
extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_moba_query_gradients(
    const __grid_constant__ TensorMap boxes, const real* dy, const real* qkv, const float* stats,
    const int* queries, const int* firsts, const int* tiles, real* parts,
    int B, int T, int H, int first_head, int heads, int length, int capacity, int chunk) {
  constexpr int STEP = N == BOX ? ROWS : BOX;
  auto& shared = init_shared<ListShared<STEP>>();
  ListJobs job{reinterpret_cast<const Span*>(tiles), B, H, first_head, heads, length, capacity};
  int last = (chunk - 1) / STEP * STEP;
  u32 n = 0;
  if (warpgroup() == 0) {
    take_registers<true, GATHERING_REGISTERS>();
    int warp = warp_uniform(warp_index());
    if (warp == 0) {
      while (job.next()) {
        if (lane_index() > 0) continue;
        int k_column = (H + job.head) * N;
#pragma unroll 1
        for (int block = firsts[job.entry(0)], key = block + last; key >= block; key -= STEP)
          shared.fill_halves(n++, job, key, boxes, k_column, boxes, k_column + H * N);
      }
    } else if (warp == 1 || warp == 2) {
      int is_dy = warp - 1, width = (is_dy ? 1 : 3) * H * N;
      for (u32 m = is_dy; job.next(); m += 2) {
        const real* head = (is_dy ? dy : qkv) + i64(job.row) * T * width + job.head * N;
        shared.gather_rows(m, job, queries, head, width, [&](int i, int token) {
          const float* lse = stats + stats_offset(job.row, job.head, token, T, H);
          copy_word_async(shared.row_stats(m) + i, lse + is_dy * BOX);
        });
      }
    }
    return;
  }

  take_registers<false, GATHERING_REGISTERS>();
  PingPong<true> order;
  for (u32 m = 0; job.next();) {
    auto read = [&](Operands<N>& x, PerRow& stat) {
      x = shared.gathered[shared.own.wait_full(m)];
      stat = PerRow::each([&](int r) { return shared.row_stats(m)[warp_row() + row_of(2 * r)]; });
      shared.own.release(m++);
    };
    QueryRows rows;
    read(rows.q, rows.lse), read(rows.dout, rows.row_delta);
    rows.keys[0] = rows.keys[1] = {0, chunk};
    auto dq = query_gradients<false>(shared, n, order, rows, last, 0, [] {});
    job.write(shared.results, dq, parts);
  }
  order.finish();
}

// ---- Rows are keys ----

// ROWS keys of one head. Earlier keys tend to have longer lists, so they come first. That order
// holds within each `band` of heads, which share the L2 cache.
struct KeysJob {
  int row, head, first;

  DEVICE KeysJob(u32 number, int band, int T, int H) {
    u32 tiles = (T + ROWS - 1) / ROWS, of_row = number % (H * tiles);
    u32 earlier = of_row / (band * tiles) * band, within = of_row % (band * tiles);
    u32 width = min(u32(band), H - earlier);  // the last band may be narrower
    row = number / (H * tiles), head = earlier + within % width, first = within / width * ROWS;
  }
};

// The mask of a stage. Each of its queries sees `count` of the job's keys, from `begin` on.
struct alignas(4) StageMask {
  struct alignas(2) {
    u8 begin, count;
  } seen[BOX];
  bool hides_any[2];  // of each consumer's keys
  bool is_last;       // of its job

  // The whole warp calls it. A lane passes the keys of queries `lane` and `lane` + 32.
  DEVICE void set(const Span (&keys)[2], int first, bool last) {
    auto clamped = [&](int key) { return u8(key < first ? 0 : min(key - first, ROWS)); };
    for (int i = 0; i < 2; ++i) {
      u8 begin = clamped(keys[i].begin), count = clamped(keys[i].end) - begin;
      seen[32 * i + lane_index()] = {begin, count};
    }
    for (int half = 0; half < 2; ++half) {
      int top = first + BOX * half;
      auto hides = [&](Span span) { return top < span.begin || span.end < top + BOX; };
      bool any = __any_sync(ALL_LANES, hides(keys[0]) || hides(keys[1]));
      if (lane_index() == 0) hides_any[half] = any, is_last = last;
    }
  }

  DEVICE void hide(RegTile<BOX>& p) const {
#pragma unroll
    for (int e = 0; e < BOX / 2; ++e) {
      auto [begin, count] = seen[column_of(e)];
      if (u32(warp_row() + row_of(e) - begin) >= count) p[e] = 0;
    }
  }
};

constexpr int GATHERED_STAGES = RING_TOKENS / BOX;  // a multiple of the 4 warps

// Each stage holds BOX queries above their dy. The producer's warps fill one each in rotation.
// `own` guards k and v, and `jobs` the number of the block's next job.
struct KeysShared {
  HeadTile stages[GATHERED_STAGES], results, k, v;
  float stats[GATHERED_STAGES][2][BOX];
  StageMask masks[GATHERED_STAGES];
  Pipeline<GATHERED_STAGES> pipeline;
  Pipeline<1> own;
  Pipeline<2> jobs;
  u32 next_jobs[2];

  DEVICE void init() {
    pipeline.init(), own.init();
    for (int i = 0; i < 2; ++i)
      init_barrier(jobs.full[i], 1), init_barrier(jobs.empty[i], THREADS / 32);
  }

  // Every warp calls it once it is `done` with a job.
  DEVICE u32 job_after(u32 done) {
    u32 number = warp_uniform(next_jobs[jobs.wait_full(done)]);
    jobs.release(done);
    return number;
  }
};

// Writes dk and dv. A job passes over the list of each block that any of its keys lies in, and then
// over the queries of their own blocks. Lists differ widely in length, so a block takes whichever
// job is next, by counting in `taken`. No sum depends on which block does it.
extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_moba_key_gradients(
    const __grid_constant__ TensorMap boxes, const real* dy, const real* qkv, const float* stats,
    const int* positions, const int* queries, const int* firsts, const int* starts, int* taken,
    real* dqkv, int B, int T, int H, int band, int length, int chunk) {
  auto& shared = init_shared<KeysShared>();
  u32 n = 0, count = u32(B) * H * ((T + ROWS - 1) / ROWS);
  if (warpgroup() == 0) {
    take_registers<true, KEYS_REGISTERS>();
    int warp = warp_uniform(warp_index());
    for (u32 done = 0, number = blockIdx.x; number < count; number = shared.job_after(done++)) {
      KeysJob job(number, band, T, H);
      const int* position = positions + i64(job.row) * T;
      i64 row_and_head = i64(job.row) * H + job.head;

      // One thread calls it. It waits until the consumers have finished the previous job.
      auto begin_job = [&] {
        Barrier& keys = shared.own.acquire(done, 2 * sizeof(HeadTile));
        for (int top = 0; top < ROWS; top += BOX) {
          shared.k.fill(top, boxes, job.row, job.first + top, (H + job.head) * N, keys);
          shared.v.fill(top, boxes, job.row, job.first + top, (2 * H + job.head) * N, keys);
        }
        u32 next = gridDim.x + atomicAdd(taken, 1);
        Barrier& known = shared.jobs.wait_empty(done);
        shared.next_jobs[done % 2] = next;
        arrive(known);
      };

      // The pass over `slots_end` stands for the own blocks, and has at least one stage.
      int slots = T / chunk, last_key = min(job.first + ROWS, T) - 1;
      auto slot_of = [&](int key) { return (key - position[key] % chunk) / chunk; };
      int slot = slot_of(job.first), slots_end = min(slot_of(last_key) + 1, slots);
      int own_end = own_queries(position, last_key, T, chunk, T).end;
      const int* start = starts + row_and_head * (slots + 1);
      for (u32 first_item = n; slot <= slots_end; ++slot) {
        bool is_list = slot < slots_end;
        int begin = is_list ? start[slot] : job.first, end = is_list ? start[slot + 1] : own_end;
        for (; begin < end; begin += BOX, ++n) {
          if (n % 4 != warp) continue;
          int tokens[2];
          Span keys[2];
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            int column = begin + 32 * i + lane_index(), at = min(column, end - 1);
            if (is_list) {
              int block = firsts[row_and_head * length + at];
              tokens[i] = queries[row_and_head * length + at], keys[i] = {block, block + chunk};
            } else {
              tokens[i] = at, keys[i] = own_keys(at, position[at] % chunk, T);
            }
            if (column >= end) keys[i] = {0, 0};
          }

          Barrier& full = shared.pipeline.wait_empty(n);
          HeadTile& stage = shared.stages[n % GATHERED_STAGES];
          const real* q = qkv + (i64(job.row) * T * 3 * H + job.head) * N;
          const real* dout = dy + (i64(job.row) * T * H + job.head) * N;
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            Source both[] = {{q, 3 * H * N, 32 * i}, {dout, H * N, BOX + 32 * i}};
            gather(stage, tokens[i], both);
            const float* lse = stats + stats_offset(job.row, job.head, tokens[i], T, H);
            auto& [shifts, deltas] = shared.stats[n % GATHERED_STAGES];
            copy_word_async(shifts + 32 * i + lane_index(), lse);
            copy_word_async(deltas + 32 * i + lane_index(), lse + BOX);
          }
          shared.masks[n % GATHERED_STAGES].set(keys, job.first, !is_list && begin + BOX >= end);
          publish(full);
          if (n == first_item && lane_index() == 0) begin_job();
        }
      }
    }
    return;
  }

  take_registers<false, KEYS_REGISTERS>();
  int half = warpgroup() - 1;
  for (u32 done = 0, number = blockIdx.x; number < count; number = shared.job_after(done++)) {
    KeyGradients sums(shared, PingPong<false>(), done);
    for (bool more = true; more; ++n) {
      n = warp_uniform(n);
      const StageMask& mask = shared.masks[shared.pipeline.wait_full(n)];
      bool partly = warp_uniform(mask.hides_any[half]);
      more = !warp_uniform(mask.is_last);
      sums.add(n, [&](RegTile<BOX>& p) {
        if (partly) mask.hide(p);
      });
    }
    sums.finish();
    KeysJob job(number, band, T, H);
    real* dk = dqkv + (((i64(job.row) * T + job.first) * 3 + 1) * H + job.head) * N;
    write_rows(shared.results, sums.dk, dk, 3 * H * N, T - job.first);
    write_rows(shared.results, sums.dv, dk + H * N, 3 * H * N, T - job.first);
  }
}
