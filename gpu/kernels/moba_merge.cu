// Merges a query's attention over its own block and, in the order chosen, over its selected ones.
//
//   places (B,T,H,top_k): each choice's entry in the lists of moba_lists.cu, or -1
//   parts (B,T top_k,H,N), part_lses (B,T top_k,H): a result for each entry
//
// Grid: a thread for every RUN channels of the `count` = B T H queries, in blocks of any size.
#include "softmax.cuh"

constexpr int RUN = 16;

struct Query {
  i64 index, token;  // in (B,T,H) and in (B,T)
  int head, channel;

  DEVICE Query(int H) {
    i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    index = thread / (N / RUN), channel = thread % (N / RUN) * RUN;
    token = index / H, head = index - token * H;
  }

  // Calls visit(index in (B,T top_k,H)) for each block that was selected.
  template <typename F>
  DEVICE void for_parts(const int* places, int T, int H, int top_k, F visit) const {
    i64 first = token / T * T * top_k;
    for (int choice = 0; choice < top_k; ++choice) {
      int place = places[index * top_k + choice];
      if (place >= 0) visit((first + place) * H + head);
    }
  }
};

// y (B,T,H,N) and `own_lse` (B,T,H) come from the query's own block. y becomes the merged output.
extern "C" __global__ void moba_merge_outputs(
    const real* parts, const float* part_lses, const float* own_lse, const int* places, real* y,
    float* lse, i64 count, int T, int H, int top_k) {
  Query query(H);
  if (query.index >= count) return;
  y += query.index * N + query.channel;

  // An online softmax, in which each block counts as one key whose score is the block's lse.
  Values<RUN> out = load<RUN>(y);
  Values<1> largest = {own_lse[query.index]}, total = {1};
  query.for_parts(places, T, H, top_k, [&](i64 part) {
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
    const real* parts, const int* places, real* dqkv, i64 count, int T, int H, int top_k) {
  Query query(H);
  if (query.index >= count) return;
  real* to = dqkv + (query.token * 3 * H + query.head) * N + query.channel;
  Values<RUN> dq = load<RUN>(to);
  query.for_parts(places, T, H, top_k, [&](i64 part) {
    dq += load<RUN>(parts + part * N + query.channel);
  });
  store(to, dq);
}
