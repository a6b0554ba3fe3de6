// RWKV-7's WKV recurrence, in chunks of 16 tokens on tensor cores. wkv_chunk.cuh has the algebra.
//
//   r, w, k, v, a, b, y and their gradients (B,T,H,N), w at most -1/2; positions (B,T)
//   states (B,H,N,N) in float32, each optional; saved (B H, chunks, N, N), for the backward
//   summaries (B H, pieces - 1, 2, N, N), or null for one piece: see wkv_pieces.cuh
//
// Grid: B H `pieces`, of `length` chunks. Block: THREADS. `_summarize` gets one piece less.
// Dynamic shared memory: a BlockShared of ForwardShared or BackwardShared, or SummaryShared.
#include "wkv_gradients.cuh"
#include "wkv_pieces.cuh"

DEVICE Inputs load_inputs(Chunk chunk, const real* r, const real* w, const real* k, const real* v,
                          const real* a, const real* b) {
  Stored x[] = {chunk.fetch(r), chunk.fetch(w), chunk.fetch(k),
                chunk.fetch(v), chunk.fetch(a), chunk.fetch(b)};
  return {x[0].get(), -exp(x[1].get()), x[2].get(), x[3].get(), x[4].get(), x[5].get()};
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) wkv_forward_summarize(
    const real* w, const real* k, const real* v, const real* a, const real* b,
    const int* positions, float* summaries, int T, int H, int pieces, int length) {
  Piece piece(false, T, H, pieces, length);
  Prefetcher prefetcher(nullptr, w, k, v, a, b);
  summarize<false>(piece, positions, false, summaries, [&](int step) {
    prefetcher.after(piece, step);
    return load_inputs(Chunk(piece, step), k, w, k, v, a, b);  // the state does not depend on r
  });
}

// `saved` is null if no backward follows.
extern "C" __global__ void __launch_bounds__(THREADS, 1) wkv_forward(
    const real* r, const real* w, const real* k, const real* v, const real* a, const real* b,
    const int* positions, const float* state, const float* summaries, real* y, float* final_state,
    real* saved, int T, int H, int pieces, int length) {
  auto& block = dynamic_shared<BlockShared<ForwardShared>>();
  Piece piece(false, T, H, pieces, length);
  Prefetcher prefetcher(nullptr, r, w, k, v, a, b);
  prefetcher.first(piece);
  begin_piece(block.handoff, piece, pieces, summaries, state, piece.head);
  piece.each_step([&](int step) {
    Chunk chunk(piece, step);
    Inputs x = load_inputs(chunk, r, w, k, v, a, b);
    prefetcher.after(piece, step);
    Documents documents = find_documents(chunk, positions);
    chunk.write(y, forward_pass(block, chunk, x, documents, saved).Y.fragment());
  });
  end_piece(block.handoff, piece, final_state);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) wkv_backward_summarize(
    const real* dy, const real* r, const real* w, const real* a, const real* b,
    const int* positions, float* summaries, int T, int H, int pieces, int length) {
  Piece piece(true, T, H, pieces, length);
  Prefetcher prefetcher(nullptr, dy, r, w, a, b);
  summarize<true>(piece, positions, false, summaries, [&](int step) {
    prefetcher.after(piece, step);
    return load_inputs(Chunk(piece, step), r, w, r, dy, a, b);  // dS does not depend on k
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) wkv_backward(
    const real* dy, const real* r, const real* w, const real* k, const real* v, const real* a,
    const real* b, const int* positions, const real* saved, const float* dfinal_state,
    const float* summaries, real* dr, real* dw, real* dk, real* dv, real* da, real* db,
    float* dstate, int T, int H, int pieces, int length) {
  auto& block = dynamic_shared<BlockShared<BackwardShared>>();
  Piece piece(true, T, H, pieces, length);
  Prefetcher prefetcher(saved, dy, r, w, k, v, a, b);
  prefetcher.first(piece);
  begin_piece(block.handoff, piece, pieces, summaries, dfinal_state, piece.head);
  piece.each_step([&](int step) {
    Chunk chunk(piece, step);
    Stored dresult = chunk.fetch(dy);
    Inputs x = load_inputs(chunk, r, w, k, v, a, b);
    Documents documents = find_documents(chunk, positions);
    Gradients d = backward_pass(block, chunk, x, dresult.get(), documents, saved);
    prefetcher.after(piece, step);
    chunk.write(dr, d.r());
    chunk.write(dw, d.log_decay() * x.log_decay);
    chunk.write(dk, d.k());
    chunk.write(dv, d.v());
    chunk.write(da, d.a());
    chunk.write(db, d.b());
  });
  end_piece(block.handoff, piece, dstate);
}
