// CUDA's built-ins and the twins of ../ptx.cuh, which let a C++ compiler take the kernels as they
// are.
#pragma once
#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "../types.cuh"
#include "block.h"

#define EMULATED
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
// One block runs at a time.
#define __shared__ static

using std::max;
using std::min;

struct alignas(8) uint2 {
  u32 x, y;
};
struct alignas(16) uint4 {
  u32 x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

inline float __uint_as_float(u32 bits) { return std::bit_cast<float>(bits); }
inline u32 __float_as_uint(float value) { return std::bit_cast<u32>(value); }
inline float rsqrtf(float x) { return 1.0f / std::sqrt(x); }
inline int atomicAdd(int* sum, int addend) { return std::exchange(*sum, *sum + addend); }
inline u32 atomicInc(u32* counter, u32 most) { return std::exchange(*counter, *counter >= most ? 0 : *counter + 1); }
inline int __popc(u32 bits) { return std::popcount(bits); }
inline int __ffs(u32 bits) { return bits ? std::countr_zero(bits) + 1 : 0; }
inline float __fdividef(float a, float b) { return a / b; }
inline u32 __funnelshift_r(u32 low, u32 high, u32 shift) { return (u64{high} << 32 | low) >> shift % 32; }
u32 __byte_perm(u32 low, u32 high, u32 selector);

// These know where they are called from, so that a test can leave one out.
void __syncthreads(const char* file = __builtin_FILE(), int line = __builtin_LINE());
void __syncwarp(const char* file = __builtin_FILE(), int line = __builtin_LINE());
void wait_for_copies(const char* file = __builtin_FILE(), int line = __builtin_LINE());
void await_inputs(const char* file = __builtin_FILE(), int line = __builtin_LINE());

template <int PENDING>
void wait_for_groups(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  if (emulator::is_kept(file, line)) emulator::complete_groups(PENDING);
}

// In these the mask is taken to be the whole warp.
u32 __ballot_sync(u32 mask, bool predicate);
u32 __reduce_max_sync(u32 mask, u32 value);
inline bool __any_sync(u32 mask, bool predicate) { return __ballot_sync(mask, predicate) != 0; }

template <class T>
T __shfl_sync(u32 /* mask */, T value, int source) {
  struct Exchange {
    T given;
    int source;
    T received;
  } own = {value, source & (WARP - 1), {}};
  const auto exchange = [](void* const* lanes) {
    for (int lane = 0; lane < WARP; ++lane) {
      auto* to = static_cast<Exchange*>(lanes[lane]);
      to->received = static_cast<Exchange*>(lanes[to->source])->given;
    }
  };
  emulator::converge(exchange, &own);
  return own.received;
}

template <class T>
T __shfl_xor_sync(u32 mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x ^ distance);
}

namespace emulator {
extern uint4* dynamic_shared;
}

inline uint4* dynamic_shared_memory() { return emulator::dynamic_shared; }
inline uint4 load_weights(const uint4* global) { return *global; }
inline void prefetch(const void* global) { static_cast<void>(*static_cast<const volatile char*>(global)); }
inline int count_arrival(int* counter) { return atomicAdd(counter, 1); }
const uint4* follow(u64 address);

inline u32 held(u32 value) { return value; }
inline const uint4* held(const uint4* global) { return global; }
inline void limit_lookahead() {}
inline void commit_copies() { emulator::close_group(); }
inline float fast_exp2(float x) { return x < -126.0f ? 0.0f : std::exp2(x); }
u32 pack_bf16(float first, float second);
u32 pack_f16(float first, float second);
float2 unpack_f16(u32 pair);
u32 fma_bf16(u32 a, u32 b, u32 c);
u32 affine_bf16(u32 pair, u32 line);
u32 select_bytes(u32 low, u32 high, u32 selectors);
void mma_f16(float (&c)[4], uint4 a, u32 b_low, u32 b_high);
void mma_bf16(float (&c)[4], uint4 a, u32 b_low, u32 b_high);
uint4 load_matrices(const uint4* row);
uint4 load_matrices_transposed(const uint4* row);
void start_copy(uint4* shared, const uint4* global, bool is_valid);
