// The sequential part of WKV: handing the state from chunk to chunk. See wkv_chunk.cuh first.
//
// The backward pass is the same recurrence with time reversed and the roles exchanged:
//
//              carries   input   probe   recalled   reader   output
//   forward    S         V       A       U          R        Y
//   backward   dS        dY      B       dX         K        dV
//
// So one function does both. A block of four warps owns a head. Each warp prepares one of the next
// four chunks; then each carries 16 rows of the state, in registers, through all four.
#pragma once
#include "wkv_chunk.cuh"

constexpr int GROUP = HEAD_TILES;

// All of a chunk that does not depend on the state, in the orientation that the scan multiplies.
struct Prepared {
  Parked probe[HEAD_TILES], reader[HEAD_TILES];           // (token, channel)
  Parked recalled_key[HEAD_TILES], input_key[HEAD_TILES];  // (channel, token)
  Parked input_to_probe, solve, recalled_to_output, input_to_output;
  float scratch[CHUNK * CHUNK];
  float decay[N];
  Documents documents;
};

// (I - lower)⁻¹ of a strictly lower triangle, in float32. A lane substitutes down one column.
DEVICE Tile invert(Tile lower, float* scratch) {
  write_tile(scratch, CHUNK, lower);
  __syncwarp();
  float column[CHUNK];
#pragma unroll
  for (int t = 0; t < CHUNK; ++t) {
    column[t] = t == lane_index();
#pragma unroll
    for (int s = 0; s < t; ++s) column[t] += scratch[t * CHUNK + s] * column[s];
  }
  __syncwarp();
  if (lane_index() < CHUNK) {
#pragma unroll
    for (int t = 0; t < CHUNK; ++t) scratch[t * CHUNK + lane_index()] = column[t];
  }
  __syncwarp();
  return read_tile(scratch, CHUNK);
}

template <bool BACKWARD>
DEVICE void prepare(Prepared& out, Keys keys, Chunk chunk, const int* positions) {
  Documents documents = chunk.documents(positions);
  Tile ab{}, ak{}, rb{}, rk{};
#pragma unroll(FAST ? HEAD_TILES : 1)  // the split products make long code
  for (int c = 0; c < HEAD_TILES; ++c) {
    Absorbed x(keys, chunk, c);
    mma(ab, x.A, x.B.t());
    mma(ak, x.A, x.K.t());
    mma(rb, x.R, x.B.t());
    mma(rk, x.R, x.K.t());
    out.probe[c].set(BACKWARD ? x.B : x.A);
    out.reader[c].set(BACKWARD ? x.K : x.R);
    out.recalled_key[c].set((BACKWARD ? x.A : x.B).t());
    out.input_key[c].set((BACKWARD ? x.R : x.K).t());
#pragma unroll
    for (int e = 0; e < 8; ++e)
      if (row_of(e) == CHUNK - 1) out.decay[TILE * c + column_of(e)] = x.faded[e];
  }
  auto oriented = [](Tile x) { return BACKWARD ? Operand(rounded(x).t()) : rounded(x); };
  ak = documents.before(ak), rb = documents.up_to(rb);
  out.input_to_probe.set(oriented(BACKWARD ? rb : ak));
  out.recalled_to_output.set(oriented(BACKWARD ? ak : rb));
  out.input_to_output.set(oriented(documents.up_to(rk)));
  out.solve.set(oriented(invert(documents.before(ab), out.scratch)));
  if (lane_index() == 0) out.documents = documents;
}

// Carries this warp's rows of the state through one chunk. Returns its 16 channels of the output.
template <bool BACKWARD>
DEVICE Tile advance(Tile (&state)[HEAD_TILES], Operand input, const Prepared& chunk, Trace* trace) {
  Documents documents = chunk.documents;
  auto sees_state = [&](int t) { return BACKWARD ? documents.last(t) : documents.first(t); };
  auto reaches_state = [&](int t) { return BACKWARD ? documents.first(t) : documents.last(t); };

  Tile probed{}, output{};  // (channel, token) and (token, channel)
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) {
    if (BACKWARD) state[c] *= along_columns(chunk.decay + TILE * c);
    Operand s = rounded(state[c]);
    if (trace) trace->state[warp_index()][c].set(s);
    mma(probed, s, chunk.probe[c].get().t());
    mma(output, chunk.reader[c].get(), s.t());
  }
  if (documents.starts) {
    probed = where([&](int, int t) { return sees_state(t); }, probed);
    output = where([&](int t, int) { return sees_state(t); }, output);
  }

  input = input.t();
  mma(probed, input, chunk.input_to_probe.get().t());
  Tile solved{};
  mma(solved, rounded(probed), chunk.solve.get().t());
  Operand recalled = rounded(solved);
  if (trace) trace->recalled[warp_index()].set(recalled);
  mma(output, chunk.input_to_output.get(), input.t());
  mma(output, chunk.recalled_to_output.get(), recalled.t());

  if (documents.starts) {
    auto kept = [&](int, int t) { return reaches_state(t); };
    recalled = rounded(where(kept, solved));
    input = rounded(where(kept, widened(input)));
#pragma unroll
    for (int c = 0; c < HEAD_TILES; ++c) state[c] = Tile{};
  }
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c) {
    mma(state[c], input, chunk.input_key[c].get().t());
    mma(state[c], recalled, chunk.recalled_key[c].get().t());
    if (!BACKWARD) state[c] *= along_columns(chunk.decay + TILE * c);
  }
  return output;
}

// `initial` (null for zeros), `final` and `traces` are optional.
template <bool BACKWARD>
DEVICE void scan(Keys keys, const real* input, const int* positions, const float* initial,
                 real* output, float* final, Trace* traces, int T, int H, bool accumulate) {
  auto& prepared = dynamic_shared<Prepared[GROUP]>();
  i64 head = blockIdx.x, own_rows = (head * N + TILE * warp_index()) * N;
  int chunks = (T + CHUNK - 1) / CHUNK;
  auto index = [&](int step) { return BACKWARD ? chunks - 1 - step : step; };
  auto chunk = [&](int step) { return Chunk(head, index(step), T, H); };

  Tile state[HEAD_TILES];
#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c)
    state[c] = initial ? read_tile(initial + own_rows + TILE * c, N) : Tile{};

  // A chunk's input, and the output to add to, are loaded a step ahead.
  auto read = [&](const real* tensor, int step) {
    return tensor && step < chunks ? chunk(step).read(tensor, warp_index()) : Operand{};
  };
  const real* addend = accumulate ? output : nullptr;
  Operand next_input = read(input, 0), next_earlier = read(addend, 0);

#pragma unroll 1
  for (int step = 0; step < chunks; ++step) {
    if (step % GROUP == 0) {
      __syncthreads();  // the last group has been read
      if (step + warp_index() < chunks)
        prepare<BACKWARD>(prepared[warp_index()], keys, chunk(step + warp_index()), positions);
      __syncthreads();
    }
    Operand own_input = next_input, earlier = next_earlier;
    next_input = read(input, step + 1), next_earlier = read(addend, step + 1);
    Trace* trace = traces ? traces + head * chunks + index(step) : nullptr;
    Tile result = advance<BACKWARD>(state, own_input, prepared[step % GROUP], trace);
    chunk(step).write(output, warp_index(), widened(earlier) + result);
  }

#pragma unroll
  for (int c = 0; c < HEAD_TILES; ++c)
    if (final) write_tile(final + own_rows + TILE * c, N, state[c]);
}
