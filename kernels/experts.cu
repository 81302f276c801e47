// Sends tokens to experts and gathers what they give. The products are in quantized.cu.
//
// Route row * top_k + i is a row's ith expert. The routes of a row that only pads the batch have
// the expert -1.
#include "kv_layout.cuh"
#include "reduce.cuh"

constexpr int MAX_EXPERTS = 1024;
constexpr int EXPERT_THREADS = 256;

// The rank is larger for a higher logit, and among equal logits for an earlier expert.
DEVICE u64 rank_of(float logit, int expert) {
  const u32 bits = __float_as_uint(logit);
  return static_cast<u64>(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | static_cast<u32>(MAX_EXPERTS - expert);
}

// Each row has one warp, whose lane i takes the row's ith route.
KERNEL(WARP)
void choose_experts(Rows logits, const Slot* slots, const float* expert_scales, int count, int top_k, int renormalize,
                    int* experts, float* weights) {
  const int row = blockIdx.x, lane = threadIdx.x;
  u64 last = ~0ull;
  int own = 0, first = 0;
  for (int turn = 0; turn < top_k; ++turn) {
    u64 best = 0;
    for (int expert = lane; expert < count; expert += WARP) {
      const u64 rank = rank_of(number(logits, row, expert), expert);
      if (rank < last && rank > best) best = rank;
    }
    last = reduce_lanes<Max>(best);
    if (turn == 0) first = MAX_EXPERTS - static_cast<int>(last);
    if (turn == lane) own = MAX_EXPERTS - static_cast<int>(last);
  }
  const auto odds = [&](int expert) { return expf(number(logits, row, expert) - number(logits, row, first)); };
  float total = renormalize && lane < top_k ? odds(own) : 0.0f;
  for (int expert = lane; expert < count && !renormalize; expert += WARP) total += odds(expert);
  total = reduce_lanes<Sum>(total);
  if (lane >= top_k) return;
  experts[row * top_k + lane] = slots[row].page < 0 ? -1 : own;
  weights[row * top_k + lane] = odds(own) / total * expert_scales[own];
}

// Lists the routes expert by expert, and pads each expert's with -1 to whole tiles. It runs as a
// single block. The order of the routes within an expert is left to chance, and changes no result.
KERNEL(EXPERT_THREADS)
void group_routes(const int* experts, int routes, int count, int tile_routes, int* members, int places) {
  __shared__ int sizes[MAX_EXPERTS];
  __shared__ int next[MAX_EXPERTS];
  for (int expert = threadIdx.x; expert < count; expert += EXPERT_THREADS) sizes[expert] = 0;
  for (int place = threadIdx.x; place < places; place += EXPERT_THREADS) members[place] = -1;
  __syncthreads();
  for (int route = threadIdx.x; route < routes; route += EXPERT_THREADS) {
    if (experts[route] >= 0) atomicAdd(&sizes[experts[route]], 1);
  }
  __syncthreads();
  for (int expert = threadIdx.x; expert < count; expert += EXPERT_THREADS) {
    int start = 0;
    for (int other = 0; other < expert; ++other) start += (sizes[other] + tile_routes - 1) & -tile_routes;
    next[expert] = start;
  }
  __syncthreads();
  for (int route = threadIdx.x; route < routes; route += EXPERT_THREADS) {
    if (experts[route] >= 0) members[atomicAdd(&next[experts[route]], 1)] = route;
  }
}

// `shared` may be null. The grid is (chunks of a row / threads, rows).
KERNEL(EXPERT_THREADS)
void combine_experts(Rows routed, const int* experts, const float* weights, int top_k, Rows shared, Rows shared_logits,
                     Rows out, int width) {
  const int row = blockIdx.y, column = (blockIdx.x * EXPERT_THREADS + threadIdx.x) * CHUNK;
  if (column >= width) return;
  Chunk sum = {};
  for (int route = row * top_k; route < (row + 1) * top_k && experts[route] >= 0; ++route) {
    sum = sum + load(routed, route, column) * weights[route];
  }
  if (shared.data) sum = sum + load(shared, row, column) * sigmoid(number(shared_logits, row, 0));
  store(out, row, column, sum, width - column);
}
