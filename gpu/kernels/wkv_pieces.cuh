// How the pieces of one row run side by side, where there are too few heads to fill the GPU.
//
// A piece maps the state affinely, in either direction: S' = S transition + offset. A first kernel
// finds that summary for all pieces but the last, by scanning the identity without inputs and zero
// with them. Each block of the main kernel then applies the summaries before its own piece.
#pragma once
#include "wkv_scan.cuh"

struct Summary {
  KeptState transition, offset;  // the transition is transposed
};

// Calls f(c) for this warpgroup's share of a state's columns of tiles.
template <typename F>
DEVICE void each_own_column(Piece piece, F f) {
  static_assert(HEAD_TILES % WARPGROUPS == 0);
#pragma unroll
  for (int c = 0; c < HEAD_TILES; c += WARPGROUPS) f(c + piece.group);
}

DEVICE Tile transposed(Tile x) {
  Tile result;
#pragma unroll
  for (int q = 0; q < 4; ++q) {
    int from = q % 2 * 2 + q / 2;
    Pair<float> pair = transpose_quarter(Pair<float>{x[2 * from], x[2 * from + 1]});
    result[2 * q] = pair.x(), result[2 * q + 1] = pair.y();
  }
  return result;
}

// The inherited hand-off carries the offset.
struct SummaryShared : BlockShared<ChunkShared> {
  Handoff<2> transition;
};

// Summarises the block's piece. `inputs(step)` gives a chunk's Inputs, with dY for v if BACKWARD.
template <bool BACKWARD, typename F>
DEVICE void summarize(Piece piece, const int* positions, bool resumes, float* summaries, F inputs) {
  SummaryShared& block = dynamic_shared<SummaryShared>();
  int i = own_tile();
  each_own_column(piece, [&](int c) {
    auto identity = Tile::each([&](int e) { return c == i && row_of(e) == column_of(e); });
    block.transition.tiles[i][c].set(identity);
    block.handoff.tiles[i][c].set(Tile{});
  });
  __syncthreads();  // the scans can begin
  piece.each_step([&](int step) {
    Chunk chunk(piece, step);
    ChunkShared& s = block.chunks[chunk.group];
    Inputs x = inputs(step);
    Documents documents = find_documents(chunk, positions, resumes);
    absorb_decay(s, chunk, x);
    compute_pairs(s, chunk, documents);
    chunk.sync();  // the pairs are ready
    advance<BACKWARD>(block.handoff, s, chunk, documents, s.V.left<TRANS>(0, i));
    advance<BACKWARD>(block.transition, s, chunk, documents, Operand{});
  });
  __syncthreads();  // the scans have ended
  Summary& summary = reinterpret_cast<Summary*>(summaries)[blockIdx.x];
  each_own_column(piece, [&](int c) {
    summary.transition[c][i].set(transposed(block.transition.tiles[i][c].get()));
    summary.offset[i][c].set(block.handoff.tiles[i][c].get());
  });
}

// sum += a bᵀ. In bfloat16 each operand is split in two, so that pieces add no rounding to S.
DEVICE void precise_mma(Tile& sum, Tile a, Tile b) {
  Operand a_high = rounded(a), b_high = rounded(b);
  if (FAST) {
    mma(sum, rounded(a - widened(a_high)), b_high.t());
    mma(sum, a_high, rounded(b - widened(b_high)).t());
  }
  mma(sum, a_high, b_high.t());
}

// Where this warp's tile c lies in the state (N,N) of head `head`.
DEVICE i64 state_offset(int head, int c) {
  return (i64(head) * N + TILE * own_tile()) * N + TILE * c;
}

// Finds the state before the block's piece. That before the row is `initial[head]`, or zero.
DEVICE void begin_piece(Handoff<>& handoff, Piece piece, int pieces, const float* summaries,
                        const float* initial, int head) {
  KeptTile* own = handoff.tiles[own_tile()];
  each_own_column(piece, [&](int c) {
    own[c].set(initial ? read_tile(initial + state_offset(head, c), N) : Tile{});
  });
#pragma unroll 1
  for (int earlier = 0; earlier < piece.index; ++earlier) {
    const Summary& summary =
        reinterpret_cast<const Summary*>(summaries)[piece.head * (pieces - 1) + earlier];
    Tile next[HEAD_TILES / WARPGROUPS];
    __syncthreads();  // the state is complete
    each_own_column(piece, [&](int c) {
      Tile sum = summary.offset[own_tile()][c].get();
#pragma unroll
      for (int k = 0; k < HEAD_TILES; ++k)
        precise_mma(sum, own[k].get(), summary.transition[c][k].get());
      next[(c - piece.group) / WARPGROUPS] = sum;
    });
    __syncthreads();  // the state has been read
    each_own_column(piece, [&](int c) { own[c].set(next[(c - piece.group) / WARPGROUPS]); });
  }
  __syncthreads();  // the scan can begin
}

// Writes the state after the row, unless `final` is null.
DEVICE void end_piece(const Handoff<>& handoff, Piece piece, float* final) {
  if (!final || piece.end < piece.chunks) return;
  __syncthreads();  // the scan has ended
  each_own_column(piece, [&](int c) {
    write_tile(final + state_offset(piece.head, c), N, handoff.tiles[own_tile()][c].get());
  });
}
