// RWKV-7's WKV recurrence, in chunks of 16 tokens on tensor cores. wkv_chunk.cuh has the algebra.
//
//   r, w, k, v, a, b, y and their gradients (B,T,H,N), w at most -1/2; positions (B,T)
//   states (B,H,N,N) in float32, each optional; saved (B H, spans, SAVED_SIZE), for the backward
//   workspace (B,H,N,N); semaphores (B,H,SEMAPHORE_STRIDE), zero at the start: see Handoff
//
// Grid: B H spans, in the `BlockOrder` that `heads` and `window` give. Block: THREADS.
// Dynamic shared memory: `ForwardShared` or `BackwardShared`.
// A block prefetches the inputs of the one `ahead` places later.
#include "wkv_gradients.cuh"

struct Fetched {
  Stored r, w, k, v, a, b;

  DEVICE Inputs get() const { return {r.get(), -exp(w.get()), k.get(), v.get(), a.get(), b.get()}; }
};

DEVICE Fetched fetch_inputs(Span span, const real* r, const real* w, const real* k, const real* v,
                            const real* a, const real* b) {
  return {span.fetch(r), span.fetch(w), span.fetch(k), span.fetch(v), span.fetch(a), span.fetch(b)};
}

// `saved` is null if no backward follows.
extern "C" __global__ void __launch_bounds__(THREADS, 1) wkv_forward(
    const real* r, const real* w, const real* k, const real* v, const real* a, const real* b,
    const int* positions, const float* state, real* y, float* final_state, real* saved,
    float* workspace, int* semaphores, int T, int H, int heads, int window, int ahead) {
  BlockOrder order{u32(T), u32(H), u32(heads), u32(window), false};
  Span span(order, blockIdx.x);
  Fetched x = fetch_inputs(span, r, w, k, v, a, b);
  prefetch_ahead(order, ahead, nullptr, r, w, k, v, a, b);
  Documents documents = find_documents(span, positions);
  Handoff handoff{state, final_state, workspace, semaphores};
  span.write(y, forward_pass(span, x.get(), documents, handoff, saved).forward.output.fragment());
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) wkv_backward(
    const real* dy, const real* r, const real* w, const real* k, const real* v, const real* a,
    const real* b, const int* positions, const real* saved, const float* dfinal_state,
    real* dr, real* dw, real* dk, real* dv, real* da, real* db, float* dstate,
    float* workspace, int* semaphores, int T, int H, int heads, int window, int ahead) {
  BlockOrder order{u32(T), u32(H), u32(heads), u32(window), true};
  Span span(order, blockIdx.x);
  start_loading_saved(span, saved);
  Fetched fetched = fetch_inputs(span, r, w, k, v, a, b);
  Stored dresult = span.fetch(dy);
  prefetch_ahead(order, ahead, saved, dy, r, w, k, v, a, b);
  Documents documents = find_documents(span, positions);
  Inputs x = fetched.get();
  Handoff handoff{dfinal_state, dstate, workspace, semaphores};
  Gradients d = backward_pass(span, x, dresult.get(), documents, handoff, [] {});
  span.write(dr, d.r());
  span.write(dw, d.log_decay() * x.log_decay);
  span.write(dk, d.k());
  span.write(dv, d.v());
  span.write(da, d.a());
  span.write(db, d.b());
}
