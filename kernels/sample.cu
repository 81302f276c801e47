// Draws tokens as crates/compute/src/sampler.rs does, without sorting: each filter finds its cut by bisection.
#include "chunks.cuh"
#include "reduce.cuh"

constexpr int SAMPLE_THREADS = 1024;

// A token this many nats below the best one is never drawn.
constexpr float NEGLIGIBLE = 25.0f;

// Drawn from a row that holds a NaN or an infinity.
constexpr u32 NO_TOKEN = 0xffffffff;

struct Draw {
  // Negative in the entries that only pad the grid.
  int row;
  // The index of their first word in the tables.
  int adjustment_table;
  int adjustments;
  float temperature;
  int top_k;
  float top_p;
  float min_p;
  float chance;
};

// A token has at most one.
struct Adjustment {
  int token;
  float penalty;
  float bias;
};

struct Candidate {
  u32 token;
  float weight;
};

// Keys that put candidates in descending order. Ties go to the lower token.
struct BestFirst {
  DEVICE u64 operator()(Candidate c) const { return static_cast<u64>(__float_as_uint(c.weight)) << 32 | ~c.token; }
};

struct ByToken {
  DEVICE u64 operator()(Candidate c) const { return ~c.token; }
};

// The tokens still in the running. Each thread keeps a list of its own, so that filtering needs no coordination.
class Candidates {
 public:
  DEVICE Candidates(const float* logits, float highest, float temperature, u32* lists)
      : logits(logits), highest(highest), temperature(temperature), list(lists + threadIdx.x) {}

  DEVICE void add(u32 token) { list[count++ * SAMPLE_THREADS] = token; }

  template <class Predicate>
  DEVICE void retain(Predicate keep) {
    const int before = count;
    count = 0;
    for (int index = 0; index < before; ++index) {
      if (const Candidate candidate = at(index); keep(candidate)) add(candidate.token);
    }
  }

  template <class Operation, class Function>
  DEVICE auto reduce(Function of) const {
    decltype(of(Candidate())) result = 0;
    for (int index = 0; index < count; ++index) result = Operation()(result, of(at(index)));
    return reduce_block<SAMPLE_THREADS, Operation>(result);
  }

  // The key at which the running total of `measure` passes `limit`, or that of the last candidate if it never does.
  template <class Key, class Measure>
  DEVICE u64 first_beyond(Key key, Measure measure, float limit) const {
    // Both ends are always keys of candidates, so few rounds are spent on the gaps between them.
    u64 low = ~reduce<Max>([&](Candidate c) { return ~key(c); }), high = reduce<Max>(key);
    while (low < high) {
      const u64 middle = high - (high - low) / 2;
      if (reduce<Sum>([&](Candidate c) { return key(c) >= middle ? measure(c) : 0.0f; }) > limit) {
        low = ~reduce<Max>([&](Candidate c) { return key(c) >= middle ? ~key(c) : 0; });
      } else {
        high = reduce<Max>([&](Candidate c) { return key(c) < middle ? key(c) : 0; });
      }
    }
    return low;
  }

  // Keeps the best, until their `measure` passes `limit`.
  template <class Measure>
  DEVICE void keep_best(Measure measure, float limit) {
    const u64 last = first_beyond(BestFirst(), measure, limit);
    retain([&](Candidate c) { return BestFirst()(c) >= last; });
  }

 private:
  DEVICE Candidate at(int index) const {
    const u32 token = list[index * SAMPLE_THREADS];
    return {token, expf((logits[token] - highest) / temperature)};
  }

  const float* logits;
  const float highest;
  const float temperature;
  u32* const list;
  int count = 0;
};

template <class Visitor>
DEVICE void visit_logits(const float* logits, int vocabulary, Visitor visit) {
#pragma unroll 2
  for (int first = threadIdx.x * CHUNK; first < vocabulary; first += SAMPLE_THREADS * CHUNK) {
    const Chunk chunk = load(logits + first);
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) {
      if (first + i < vocabulary) visit(first + i, chunk.at[i]);
    }
  }
}

DEVICE void adjust(float* logits, const Adjustment* adjustments, int count) {
  constexpr float LARGEST = 3.40282347e38f;
  for (int index = threadIdx.x; index < count; index += SAMPLE_THREADS) {
    const Adjustment adjustment = adjustments[index];
    const float logit = logits[adjustment.token];
    const float penalized = logit > 0.0f ? logit / adjustment.penalty : logit * adjustment.penalty;
    logits[adjustment.token] = fminf(fmaxf(penalized, -LARGEST), LARGEST) + adjustment.bias;
  }
}

struct Best {
  float logit;
  u32 token;
  bool all_finite;
};

DEVICE Best find_best(const float* logits, int vocabulary) {
  float highest = __uint_as_float(0xff800000);
  u32 best = 0;
  int broken = 0;
  visit_logits(logits, vocabulary, [&](u32 token, float logit) {
    broken |= logit - logit != 0.0f;
    if (logit > highest) highest = logit, best = token;
  });
  const float overall = reduce_block<SAMPLE_THREADS, Max>(highest);
  best = ~reduce_block<SAMPLE_THREADS, Max>(highest == overall ? ~best : 0);
  return {overall, best, !reduce_block<SAMPLE_THREADS, Max>(broken)};
}

DEVICE u32 draw_token(float* logits, int vocabulary, Draw draw, const u32* tables, u32* lists) {
  Best best = find_best(logits, vocabulary);
  if (!best.all_finite) return NO_TOKEN;
  if (draw.adjustments > 0) {
    adjust(logits, reinterpret_cast<const Adjustment*>(tables + draw.adjustment_table), draw.adjustments);
    __syncthreads();
    best = find_best(logits, vocabulary);
  }
  // The second is so if every token is banned.
  if (draw.temperature == 0.0f || best.logit - best.logit != 0.0f) return best.token;

  Candidates candidates(logits, best.logit, draw.temperature, lists);
  visit_logits(logits, vocabulary, [&](u32 token, float logit) {
    if (logit >= best.logit - NEGLIGIBLE * draw.temperature) candidates.add(token);
  });
  const auto weight = [](Candidate c) { return c.weight; };
  if (draw.top_k > 0) candidates.keep_best([](Candidate) { return 1.0f; }, draw.top_k - 1);
  if (draw.top_p < 1.0f) candidates.keep_best(weight, draw.top_p * candidates.reduce<Sum>(weight));
  // The best token weighs exactly one.
  if (draw.min_p > 0.0f) candidates.retain([&](Candidate c) { return c.weight >= draw.min_p; });
  return ~static_cast<u32>(candidates.first_beyond(ByToken(), weight, draw.chance * candidates.reduce<Sum>(weight)));
}

// One block for each draw. It adjusts its row of f32 logits in place, and uses `list_words` words of `lists`.
KERNEL(SAMPLE_THREADS)
void sample(Rows logits, int vocabulary, const Draw* draws, const u32* tables, u32* lists, int list_words,
            u32* tokens) {
  const Draw draw = draws[blockIdx.x];
  if (draw.row < 0) return;
  float* row = static_cast<float*>(logits.data) + static_cast<u64>(draw.row) * logits.stride;
  const u32 token = draw_token(row, vocabulary, draw, tables, lists + static_cast<u64>(blockIdx.x) * list_words);
  if (threadIdx.x == 0) tokens[blockIdx.x] = token;
}
