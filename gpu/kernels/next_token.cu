// Draws each row's next token, as oracle/ops/next_token.py does, and advances the row.
//
//   logits (R, stride): V logits, then padding up to a multiple of 4. A `cap` soft-caps them.
//   counts (slots,V), or null; stops (states,V), or null; ids, logprobs (R, steps)
//   summaries (R, chunks): scratch, a `Summary` for each CHUNK tokens
//   gpu/ops/next_token.py describes `settings` and the vectors (R) of its `Rows`.
//
// The token is the one with the best score, logit / temperature + Gumbel noise, among those that
// the filters keep. Every filter keeps the logits from some floor upwards, so nothing is sorted.
// `summarize_chunks` finds each chunk's best candidate without a floor, and `next_token` reads a
// chunk again only if a floor cuts through it. Top-p's floor is never computed: if the likelier
// tokens already hold that share, the winner is rejected, and the floor rises above it.
#include "philox.cuh"
#include "reduce.cuh"

constexpr int NOT_FINITE = -1, STOPPED = 255;
constexpr float HIGHEST = 3.4028234e38f, LOWEST = -HIGHEST, TINY = 1.17549435e-38f;

// A warp takes a chunk, and each lane a few groups of it. A group shares one call of Philox.
constexpr int GROUP = 4, GROUPS = 4, CHUNK = 32 * GROUPS * GROUP;
using Logits = Values<GROUPS * GROUP>;

DEVICE int token_at(int chunk, int i) {
  return chunk * CHUNK + (i / GROUP * 32 + lane_index()) * GROUP + i % GROUP;
}

struct Settings {
  float noisy, inverse_temperature, top_k, top_p, min_p_gap;
  float repetition, inverse_repetition, presence, frequency, known;
};

struct Candidate {
  float score, logit, token;  // a float holds any token exactly
};

// The largest of some logits, and the sum of their weights if that one weighs 1.
struct Mass {
  float top, total;
};

struct Summary {
  Mass model, sampled;  // before the penalties and the temperature, and after them
  Candidate best;       // its score counts from sampled.top
};

// -log(-log(1 - u)) for u = (word + 1/2) / 2³². Winners have a tiny u, which 1 - u would lose.
DEVICE float gumbel_noise(u32 word) {
  float u = (word + 0.5f) * 0x1p-32f, rest = (~word + 0.5f) * 0x1p-32f;
  float series = u * (1 + u * (0.5f + u * (0.33333333f + u * 0.25f)));
  return -__logf(u < 0.0625f ? series : -__logf(rest));
}

// The candidate with the best score, or the first of them, among the threads that `most` spans.
template <typename F>
DEVICE Candidate winner(Candidate own, F most) {
  float score = most(own.score);
  float token = -most(own.score == score ? -own.token : LOWEST);
  return {score, most(own.token == token ? own.logit : LOWEST), token};
}

DEVICE Candidate better(Candidate first, Candidate second) {
  return second.score > first.score ? second : first;
}

DEVICE Candidate no_candidate() { return {-infinity(), LOWEST, HIGHEST}; }

// One row's logits. Both kernels must get the same bits, so no rounding is left to the compiler.
struct Row {
  const real* logits;
  const int* counts;
  Settings how;
  u32 drawn, key_low, key_high;
  int V;
  float cap;

  DEVICE float capped(float x) const { return cap ? __fmul_rn(cap, tanhf(x * (1 / cap))) : x; }

  DEVICE float penalized(float x, int count) const {
    if (!count) return x;
    x = __fmul_rn(x, x < 0 ? how.repetition : how.inverse_repetition);
    if (count > 1) x -= fmaf(how.frequency, count / 2, how.presence);
    return fminf(fmaxf(x, LOWEST), HIGHEST);
  }

  // The model's own logits, with LOWEST in the padding.
  DEVICE Logits model(int chunk) const {
    Values<GROUP> groups[GROUPS];
#pragma unroll
    for (int g = 0; g < GROUPS; ++g)
      groups[g] = load<GROUP>(logits + min(token_at(chunk, g * GROUP), (V - 1) & -GROUP));
    Logits x = Logits::each([&](int i) { return groups[i / GROUP][i % GROUP]; });
    if (cap) x = map(x, [&](float e) { return capped(e); });
    return cut(x, chunk, V, LOWEST);
  }

  // Those after the penalties, with -infinity for the tokens that cannot be drawn.
  DEVICE Logits sampled(int chunk, Logits x) const {
    if (counts) {
      int seen[Logits::SIZE];
#pragma unroll
      for (int i = 0; i < Logits::SIZE; ++i)
        seen[i] = token_at(chunk, i) < V ? counts[token_at(chunk, i)] : 0;
      x = Logits::each([&](int i) { return penalized(x[i], seen[i]); });
    }
    return cut(x, chunk, how.known, -infinity());
  }
  DEVICE Logits sampled(int chunk) const { return sampled(chunk, model(chunk)); }

  static DEVICE Logits cut(Logits x, int chunk, int end, float filler) {
    if ((chunk + 1) * CHUNK <= end) return x;
    return Logits::each([&](int i) { return token_at(chunk, i) < end ? x[i] : filler; });
  }

  // The difference comes first, so that `top` gets exactly 0 at any temperature.
  DEVICE float tempered(float x, float top) const { return (x - top) * how.inverse_temperature; }

  // The sum of the weights of this lane's logits x from `floor` upwards.
  DEVICE float weight(Logits x, float floor, float top) const {
    return sum(map(x, [&](float e) { return __expf(e >= floor ? tempered(e, top) : LOWEST); }));
  }

  // The best of a chunk's logits x from `floor` upwards. The whole warp must call this.
  DEVICE Candidate best(int chunk, Logits x, float floor, float top) const {
    Candidate own = no_candidate();
#pragma unroll
    for (int first = 0; first < Logits::SIZE; first += GROUP) {
      if (fmaxf(fmaxf(x[first], x[first + 1]), fmaxf(x[first + 2], x[first + 3])) < floor) continue;
      Words random = philox({u32(token_at(chunk, first) / GROUP), drawn, key_low, key_high});
#pragma unroll
      for (int i = first; i < first + GROUP; ++i) {
        float score = tempered(x[i], top) + how.noisy * gumbel_noise(random.at[i - first]);
        if (x[i] >= floor) own = better(own, {score, x[i], float(token_at(chunk, i))});
      }
    }
    return winner(own, [](float e) { return across_lanes<Max>(e); });
  }
};

DEVICE float largest_in_warp(Logits x) {
  float top = LOWEST;
#pragma unroll
  for (int i = 0; i < Logits::SIZE; ++i) top = fmaxf(top, x[i]);
  return across_lanes<Max>(top);
}

// Grid: (R, enough blocks for a warp to each chunk).
extern "C" __global__ void __launch_bounds__(128) summarize_chunks(
    const real* logits, const float* settings, const int* counts, const int* slots,
    const int* key_low, const int* key_high, const int* drawn, float* summaries, float cap, int V,
    int stride, int chunks) {
  wait_for_earlier_kernels();
  i64 r = blockIdx.x, slot = slots[r];
  int chunk = blockIdx.y * (blockDim.x / 32) + warp_index();
  if (slot < 0 || chunk >= chunks) return;
  Row row{logits + r * stride, counts ? counts + slot * V : nullptr,
          *reinterpret_cast<const Settings*>(settings), u32(drawn[r]), u32(key_low[r]),
          u32(key_high[r]), V, cap};

  Summary own;
  Logits x = row.model(chunk);
  own.model.top = largest_in_warp(x);
  // 0 · x makes the total NaN if a logit is not finite, even if it is -infinity.
  own.model.total = across_lanes<Sum>(sum(exp(x - own.model.top) + 0 * x));
  x = row.sampled(chunk, x);
  own.sampled.top = largest_in_warp(x);
  own.sampled.total = across_lanes<Sum>(row.weight(x, LOWEST, own.sampled.top));
  own.best = row.best(chunk, x, LOWEST, own.sampled.top);
  if (lane_index() == 0) reinterpret_cast<Summary*>(summaries)[r * chunks + chunk] = own;
}

// Turns a float's bits into a number that is smaller for a larger float, and back.
DEVICE u32 descending(u32 bits) { return bits >> 31 ? bits : bits ^ 0x7fffffff; }

// The k-th largest of the values, at least k in the block, on which each_value(f) calls f.
// This is a radix select, which finds one byte in each pass.
template <typename F>
DEVICE float kth_largest(int k, F each_value) {
  __shared__ int histograms[4][256];
  for (int i = threadIdx.x; i < 4 * 256; i += blockDim.x) histograms[i / 256][i % 256] = 0;
  __syncthreads();  // the histograms are empty
  u32 found = 0;
#pragma unroll 1
  for (int byte = 3; byte >= 0; --byte) {
    int* bins = histograms[byte];
    each_value([&](float x) {
      u32 leading = descending(__float_as_uint(x)) >> 8 * byte;
      if (leading / 256 == found) atomicAdd(bins + leading % 256, 1);
    });
    __syncthreads();  // every value is counted

    // Each warp scans the bins, eight to a lane, and then walks through the eight that reach k.
    int own = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) own += bins[8 * lane_index() + i];
    int reached = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      int earlier = __shfl_up_sync(ALL_LANES, reached, distance);
      if (lane_index() >= distance) reached += earlier;
    }
    int lane = __popc(__ballot_sync(ALL_LANES, reached < k)), bin = 8 * lane;
    k -= __shfl_sync(ALL_LANES, reached - own, lane);
    while (k > bins[bin]) k -= bins[bin++];
    found = 256 * found + bin;
  }
  return __uint_as_float(descending(found));
}

// Skips the denormals, which a comparison would flush to 0.
DEVICE float just_above(float x) { return x == 0 ? TINY : nextafterf(x, infinity()); }

// A block's search of one row, whose largest logit after the penalties is `top`.
struct Search {
  Row row;
  const Summary* summaries;
  int chunks;
  float top;

  // Calls visit(chunk), in one warp, on each chunk that reaches `floor`.
  template <typename F>
  DEVICE void each_chunk(float floor, F visit) const {
#pragma unroll 1
    for (int chunk = warp_index(); chunk < chunks; chunk += blockDim.x / 32)
      if (summaries[chunk].sampled.top >= floor) visit(chunk);
  }

  // The k-th largest logit. That of the chunks' tops is no larger, and rules out most chunks.
  DEVICE float top_k_floor(int k) const {
    float floor = k > chunks ? LOWEST : kth_largest(k, [&](auto count) {
      for (int chunk = threadIdx.x; chunk < chunks; chunk += blockDim.x)
        count(summaries[chunk].sampled.top);
    });
    return kth_largest(k, [&](auto count) {
      each_chunk(floor, [&](int chunk) {
        Logits x = row.sampled(chunk);
#pragma unroll
        for (int i = 0; i < Logits::SIZE; ++i)
          if (x[i] >= floor) count(x[i]);
      });
    });
  }

  DEVICE float weight_from(float floor) const {
    float own = 0;
    each_chunk(floor, [&](int chunk) { own += row.weight(row.sampled(chunk), floor, top); });
    return across_block<Sum>(own);
  }

  DEVICE Candidate best_from(float floor) const {
    Candidate own = no_candidate();
    each_chunk(floor, [&](int chunk) {
      Candidate best = summaries[chunk].best;
      best.score += row.tempered(summaries[chunk].sampled.top, top);
      if (best.logit < floor) best = row.best(chunk, row.sampled(chunk), floor, top);
      own = better(own, best);
    });
    return winner(own, [](float e) { return across_block<Max>(e); });
  }

  // `total` is the weight of all tokens. The loop ends, since nothing is likelier than `top`.
  DEVICE int draw(float total) const {
    const Settings& how = row.how;
    float floor = how.top_k ? top_k_floor(how.top_k) : LOWEST;
    if (how.top_k && how.top_p < 1) total = weight_from(floor);
    floor = fmaxf(floor, top - how.min_p_gap);
    for (;;) {
      Candidate best = best_from(floor);
      floor = just_above(best.logit);
      if (how.top_p == 1 || weight_from(floor) < how.top_p * total) return best.token;
    }
  }
};

// Grid: a block for each row, of any whole number of warps.
extern "C" __global__ void __launch_bounds__(1024) next_token(
    const real* logits, const float* settings, const float* summaries, const u8* stops, int* counts,
    int* tokens, int* positions, int* slots, int* left, const int* key_low, const int* key_high,
    int* drawn, int* states, int* taken, int* ids, float* logprobs, float cap, int V, int stride,
    int chunks, int steps) {
  wait_for_earlier_kernels();
  i64 r = blockIdx.x, slot = slots[r];
  if (slot < 0) return;
  Row row{logits + r * stride, counts ? counts + slot * V : nullptr,
          *reinterpret_cast<const Settings*>(settings), u32(drawn[r]), u32(key_low[r]),
          u32(key_high[r]), V, cap};
  const Summary* parts = reinterpret_cast<const Summary*>(summaries) + r * chunks;

  // The whole row's masses: first the model's, then the sampled one.
  Values<2> tops{LOWEST, LOWEST}, totals{};
  for (int chunk = threadIdx.x; chunk < chunks; chunk += blockDim.x)
    tops = {fmaxf(tops[0], parts[chunk].model.top), fmaxf(tops[1], parts[chunk].sampled.top)};
  tops = across_block<Max>(tops);
  for (int chunk = threadIdx.x; chunk < chunks; chunk += blockDim.x) {
    Mass model = parts[chunk].model, sampled = parts[chunk].sampled;
    totals[0] += model.total * __expf(model.top - tops[0]);
    totals[1] += sampled.total * __expf(row.tempered(sampled.top, tops[1]));
  }
  totals = across_block<Sum>(totals);
  bool finite = totals[0] == totals[0];
  int token = finite ? Search{row, parts, chunks, tops[1]}.draw(totals[1]) : NOT_FINITE;

  // The others have read all that changes here before the last reduction's barrier.
  if (threadIdx.x) return;
  int step = taken[r], position = positions[r], remaining = left[r] - 1, state = states[r];
  float logprob = 0;
  if (finite) {
    logprob = row.capped(get(row.logits + token)) - tops[0] - __logf(totals[0]);
    if (stops) state = stops[i64(state) * V + token];
    if (counts) counts[slot * V + token] += 2;
    tokens[r] = token;
  }
  ids[r * steps + step] = token, logprobs[r * steps + step] = logprob;
  positions[r] = position + 1, drawn[r] = row.drawn + 1, taken[r] = step + 1;
  left[r] = remaining, states[r] = state;
  if (!finite || !remaining || state == STOPPED) slots[r] = -1;
}
