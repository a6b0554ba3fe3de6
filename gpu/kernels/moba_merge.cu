// Merges a query's attention over its own block and, in the order chosen, over its selected ones.
//
//   places (B,H,T,top_k): each choice's entry in the lists of moba_lists.cu, or -1
//   parts (B,heads,T top_k,N), part_lses (B,heads,T top_k): a result for each entry
//
// A launch takes `heads` heads from `first_head` on.
// Grid: a thread for every RUN channels of the `count` = B T `heads` queries. Block: any.
#include "softmax.cuh"

constexpr int RUN = 16;

struct Query {
  i64 number, token, index;  // `token` is in (B,T), and `index` in (B,T,H)
  i64 first_place, first_part;
  int head, channel, top_k;

  DEVICE Query(int T, int H, int first_head, int heads, int top_k) : top_k(top_k) {
    i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    number = thread / (N / RUN), channel = thread % (N / RUN) * RUN;
    token = number / heads;
    int within = number - token * heads;
    head = first_head + within, index = token * H + head;
    i64 row = token / T;
    first_place = ((row * H + head) * T + (token - row * T)) * top_k;
    first_part = (row * heads + within) * T * top_k;
  }

  // Calls visit(index in `part_lses`) for each block that was selected.
  template <typename F>
  DEVICE void for_parts(const int* places, F visit) const {
    for (int choice = 0; choice < top_k; ++choice) {
      int place = places[first_place + choice];
      if (place >= 0) visit(first_part + place);
    }
  }
};

// y (B,T,H,N) and `own_lse` (B,T,H) come from the query's own block. y becomes the merged output.
extern "C" __global__ void moba_merge_outputs(
    const real* parts, const float* part_lses, const float* own_lse, const int* places, real* y,
    float* lse, i64 count, int T, int H, int first_head, int heads, int top_k) {
  Query query(T, H, first_head, heads, top_k);
  if (query.number >= count) return;
  y += query.index * N + query.channel;

  // An online softmax, in which each block counts as one key whose score is the block's lse.
  Values<RUN> out = load<RUN>(y);
  Values<1> largest = {own_lse[query.index]}, total = {1};
  query.for_parts(places, [&](i64 part) {
    Values<1> score = {part_lses[part]}, before = largest;
    largest = {fmaxf(before[0], score[0])};
    float rescale = weight(before, largest)[0], p = weight(score, largest)[0];
    out = out * rescale + load<RUN>(parts + part * N + query.channel) * p;
    total = total * rescale + p;
  });
  store(y, out * (1 / total[0]));
  if (query.channel == 0) lse[query.index] = log_sum_exp(largest, total)[0];
}

// Adds the parts to dq in dqkv (B,T,3,H,N).
extern "C" __global__ void moba_merge_gradients(
    const real* parts, const int* places, real* dqkv,
    i64 count, int T, int H, int first_head, int heads, int top_k) {
  Query query(T, H, first_head, heads, top_k);
  if (query.number >= count) return;
  real* to = dqkv + (query.token * 3 * H + query.head) * N + query.channel;
  Values<RUN> dq = load<RUN>(to);
  query.for_parts(places, [&](i64 part) {
    dq += load<RUN>(parts + part * N + query.channel);
  });
  store(to, dq);
}
