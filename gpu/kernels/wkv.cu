// WKV by itself, in chunks of 16 tokens on tensor cores. wkv_chunk.cuh has the algebra.
//
//   r, w, k, v, a, b, y and their gradients (B,T,H,N), w at most -1/2; positions (B,T)
//   states (B,H,N,N) in float32, each optional; trace (B H, spans, TRACE)
//   batons (B,H,N,N), and turns (B,H,TURN_STRIDE), which are zero at the start: see Relay
//
// Grid: B H spans, in the `Order` that `heads` and `window` give. Block: THREADS.
// Dynamic shared memory: Wound, or backward Unwound.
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

// `trace` is null if no backward follows.
extern "C" __global__ void __launch_bounds__(THREADS, 1) wkv_forward(
    const real* r, const real* w, const real* k, const real* v, const real* a, const real* b,
    const int* positions, const float* state, real* y, float* final_state, real* trace,
    float* batons, int* turns, int T, int H, int heads, int window, int ahead) {
  Order order{u32(T), u32(H), u32(heads), u32(window), false};
  Span span(order, blockIdx.x);
  Fetched x = fetch_inputs(span, r, w, k, v, a, b);
  prefetch_ahead(order, ahead, nullptr, r, w, k, v, a, b);
  Documents documents = find_documents(span, positions);
  Relay relay{state, final_state, batons, turns};
  span.write(y, forward_pass(span, x.get(), documents, relay, trace).forward.output.patch());
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) wkv_backward(
    const real* dy, const real* r, const real* w, const real* k, const real* v, const real* a,
    const real* b, const int* positions, const real* trace, const float* dfinal_state,
    real* dr, real* dw, real* dk, real* dv, real* da, real* db, float* dstate,
    float* batons, int* turns, int T, int H, int heads, int window, int ahead) {
  Order order{u32(T), u32(H), u32(heads), u32(window), true};
  Span span(order, blockIdx.x);
  start_reading_trace(span, trace);
  Fetched fetched = fetch_inputs(span, r, w, k, v, a, b);
  Stored dresult = span.fetch(dy);
  prefetch_ahead(order, ahead, trace, dy, r, w, k, v, a, b);
  Documents documents = find_documents(span, positions);
  Inputs x = fetched.get();
  Relay relay{dfinal_state, dstate, batons, turns};
  Gradients d = backward_pass(span, x, dresult.get(), documents, relay, [] {});
  span.write(dr, d.r());
  span.write(dw, d.log_decay() * x.log_decay);
  span.write(dk, d.k());
  span.write(dv, d.v());
  span.write(da, d.a());
  span.write(db, d.b());
}
