// WKV in chunks of 16 tokens on tensor cores. wkv_chunk.cuh has the algebra.
//
//   r, w, k, v, a, b, y and their gradients (B,T,H,N); positions (B,T)
//   states (B,H,N,N) in float32, each optional; traces: one Trace per head and chunk
//
// Blocks have 128 threads. With `accumulate`, dr, dk and dv are added to, not overwritten.
#include "wkv_scan.cuh"

// Grid: B H. Dynamic shared memory: GROUP Prepared. `trace` is null if no backward follows.
extern "C" __global__ void __launch_bounds__(128) wkv_forward(
    const real* r, const real* w, const real* k, const real* v, const real* a, const real* b,
    const int* positions, const float* state, real* y, float* final_state, real* trace,
    int T, int H) {
  scan<false>({r, w, k, a, b}, v, positions, state, y, final_state,
              reinterpret_cast<Trace*>(trace), T, H, false);
}

// Launched like wkv_forward.
extern "C" __global__ void __launch_bounds__(128) wkv_backward(
    const real* r, const real* w, const real* k, const real* dy, const real* a, const real* b,
    const int* positions, const float* dfinal_state, real* dv, float* dstate, real* dtrace,
    int T, int H, int accumulate) {
  scan<true>({r, w, k, a, b}, dy, positions, dfinal_state, dv, dstate,
             reinterpret_cast<Trace*>(dtrace), T, H, accumulate);
}

// With both traces known, every chunk's remaining gradients are its own business.
// Grid: B H chunks. A warp takes 16 key channels and needs nothing from the others.
extern "C" __global__ void __launch_bounds__(128) wkv_key_gradients(
    const real* r, const real* w, const real* k, const real* v, const real* a, const real* b,
    const real* dy, const int* positions, const real* trace, const real* dtrace,
    real* dr, real* dw, real* dk, real* da, real* db, int T, int H, int accumulate) {
  int chunks = (T + CHUNK - 1) / CHUNK, c = warp_index();
  Chunk chunk(blockIdx.x / chunks, blockIdx.x % chunks, T, H);
  Documents documents = chunk.documents(positions);
  const Trace& forward = reinterpret_cast<const Trace*>(trace)[blockIdx.x];
  const Trace& backward = reinterpret_cast<const Trace*>(dtrace)[blockIdx.x];

  // Sums over the value channels: the gradients that come through the state, and those of the
  // four token-by-token matrices.
  Tile dR{}, dA{}, dB{}, dK{}, dab{}, dak{}, drb{}, drk{}, carried{};
#pragma unroll
  for (int i = 0; i < HEAD_TILES; ++i) {
    Operand S = forward.state[i][c].get(), dS = backward.state[i][c].get();
    Operand U = forward.recalled[i].get().t(), dX = backward.recalled[i].get().t();
    Operand V = chunk.read(v, i), dY = chunk.read(dy, i);
    carried += widened(S) * widened(dS);
    Transposed state = factor(S), dstate = factor(dS);
    mma(dR, dY, state);
    mma(dA, dX, state);
    mma(dB, U, dstate);
    mma(dK, V, dstate);
    mma(dab, dX, U.t());
    mma(dak, dX, V.t());
    mma(drb, dY, U.t());
    mma(drk, dY, V.t());
  }
  if (documents.starts) {
    auto first = [&](int t, int) { return documents.first(t); };
    auto last = [&](int t, int) { return documents.last(t); };
    dR = where(first, dR), dA = where(first, dA), dB = where(last, dB), dK = where(last, dK);
    carried = Tile{};
  }

  // Every token's decay scales all that the chunk hands on. The first token's scales just the old
  // state, after that token has recalled from it.
  Absorbed x({r, w, k, a, b}, chunk, c);
  Tile handed_on = carried + dB * widened(x.B) + dK * widened(x.K);
  Tile from_state = dR * widened(x.R) + where([](int t, int) { return t > 0; }, dA * widened(x.A));
  Tile first = column_sums(carried + from_state);

  Operand ab = rounded(documents.before(dab)), ak = rounded(documents.before(dak));
  Operand rb = rounded(documents.before(drb)), rk = rounded(documents.before(drk));
  Transposed R = factor(x.R), A = factor(x.A), B = factor(x.B), K = factor(x.K);
  mma(dR, rb, B), mma(dR, rk, K);
  mma(dA, ab, B), mma(dA, ak, K);
  mma(dB, ab.t(), A), mma(dB, rb.t(), R);
  mma(dK, ak.t(), A), mma(dK, rk.t(), R);

  // A token's log-decay is part of g from that token on, and of A's exponent from the next on.
  // For the first token of a chunk or a document these terms cancel, so they are not used there.
  Tile recalled = dA * widened(x.A);
  Tile all = dR * widened(x.R) + recalled - dB * widened(x.B) - dK * widened(x.K);
  Tile later = column_sums(handed_on) + remaining_sums(all) - recalled;
  Tile dlog_decay = where([](int t, int) { return t == 0; }, first) +
                    where([&](int t, int) { return !((documents.starts | 1) >> t & 1); }, later);

  // What a token reads of its own writing never decays. Added any sooner, it would cancel in `all`.
  Tile own_b = along_rows(diagonal(drb)), own_k = along_rows(diagonal(drk));
  dR += own_b * widened(x.B) + own_k * widened(x.K);
  dB += own_b * widened(x.R), dK += own_k * widened(x.R);

  auto earlier = [&](const real* d) { return accumulate ? widened(chunk.read(d, c)) : Tile{}; };
  Tile r_total = earlier(dr) + dR * x.faded, k_total = earlier(dk) + dK * x.grown;
  chunk.write(dr, c, r_total);
  chunk.write(dk, c, k_total);
  chunk.write(da, c, dA * x.faded_before);
  chunk.write(db, c, dB * x.grown);
  chunk.write(dw, c, dlog_decay * x.log_decay);
}
