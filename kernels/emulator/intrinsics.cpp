#include "intrinsics.h"

#include <cstring>

#include "half.h"
#include "memory.h"

using namespace emulator;

uint4* emulator::dynamic_shared;

const uint4* follow(u64 address) { return static_cast<const uint4*>(device_bytes(address, sizeof(uint4))); }

namespace {

template <class Operands>
Operands& of(void* const* lanes, int lane) {
  return *static_cast<Operands*>(lanes[lane]);
}

struct Product {
  float* c;
  u32 a[4];
  u32 b[2];
};

using Quad [[gnu::vector_size(16)]] = float;

// Gathers the fragments into plain matrices, by the layout that ../ptx.cuh gives. `a` is held
// transposed.
template <float (*decode)(uint16_t)>
void multiply_fragments(void* const* lanes) {
  u32 a_pairs[8][16], b_pairs[8][8];
  for (int lane = 0; lane < WARP; ++lane) {
    const Product& own = of<Product>(lanes, lane);
    for (int i = 0; i < 4; ++i) a_pairs[lane % 4 + i / 2 * 4][lane / 4 + i % 2 * 8] = own.a[i];
    for (int i = 0; i < 2; ++i) b_pairs[lane % 4 + i * 4][lane / 4] = own.b[i];
  }
  alignas(Quad) float a[16][16], b[16][8];
  for (int k = 0; k < 16; ++k) {
    for (int row = 0; row < 16; ++row) a[k][row] = decode(a_pairs[k / 2][row] >> k % 2 * 16);
    for (int column = 0; column < 8; ++column) b[k][column] = decode(b_pairs[k / 2][column] >> k % 2 * 16);
  }
  for (int column = 0; column < 8; ++column) {
    Quad sums[4] = {};
    for (int k = 0; k < 16; ++k) {
      for (int i = 0; i < 4; ++i) sums[i] += reinterpret_cast<const Quad*>(a[k])[i] * b[k][column];
    }
    for (int row = 0; row < 16; ++row) {
      of<Product>(lanes, row % 8 * 4 + column / 2).c[row / 8 * 2 + column % 2] += sums[row / 4][row % 4];
    }
  }
}

template <float (*decode)(uint16_t)>
void mma(float* c, uint4 a, u32 b_low, u32 b_high) {
  Product own = {c, {a.x, a.y, a.z, a.w}, {b_low, b_high}};
  converge(multiply_fragments<decode>, &own);
}

struct MatrixLoad {
  uint16_t row[8];
  uint16_t received[4][2];
};

template <bool TRANSPOSED>
void distribute_matrices(void* const* lanes) {
  for (int lane = 0; lane < WARP; ++lane) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      for (int half = 0; half < 2; ++half) {
        int row = lane / 4, column = lane % 4 * 2 + half;
        if (TRANSPOSED) std::swap(row, column);
        of<MatrixLoad>(lanes, lane).received[matrix][half] = of<MatrixLoad>(lanes, matrix * 8 + row).row[column];
      }
    }
  }
}

void trap_unless_aligned(const void* pointer) {
  if (reinterpret_cast<uintptr_t>(pointer) % sizeof(uint4) != 0) __builtin_trap();
}

template <bool TRANSPOSED>
uint4 ldmatrix(const uint4* row) {
  trap_unless_aligned(row);
  MatrixLoad own;
  std::memcpy(own.row, row, sizeof own.row);
  converge(distribute_matrices<TRANSPOSED>, &own);
  return std::bit_cast<uint4>(own.received);
}

}  // namespace

u32 __byte_perm(u32 low, u32 high, u32 selector) {
  const u64 bytes = static_cast<u64>(high) << 32 | low;
  u32 result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

u32 select_bytes(u32 low, u32 high, u32 selectors) {
  u32 bytes = __byte_perm(low, high, selectors);
  for (int i = 0; i < 4; ++i) {
    if (!(selectors >> 4 * i & 8)) continue;
    const u32 own = 0xffu << 8 * i;
    bytes = bytes >> 8 * i & 0x80 ? bytes | own : bytes & ~own;
  }
  return bytes;
}

void __syncthreads(const char* file, int line) {
  if (is_kept(file, line)) wait_for_block(line);
}

void __syncwarp(const char* file, int line) {
  if (is_kept(file, line)) converge([](void* const*) {}, nullptr);
}

void wait_for_copies(const char* file, int line) {
  if (is_kept(file, line)) complete_copies();
}

void await_inputs(const char* file, int line) {
  if (is_kept(file, line)) wait_for_earlier_kernels();
}

u32 __ballot_sync(u32 /* mask */, bool predicate) {
  const auto vote = [](void* const* lanes) {
    u32 votes = 0;
    for (int lane = 0; lane < WARP; ++lane) votes |= of<u32>(lanes, lane) << lane;
    for (int lane = 0; lane < WARP; ++lane) of<u32>(lanes, lane) = votes;
  };
  u32 own = predicate;
  converge(vote, &own);
  return own;
}

u32 __reduce_max_sync(u32 /* mask */, u32 value) {
  const auto reduce = [](void* const* lanes) {
    u32 largest = 0;
    for (int lane = 0; lane < WARP; ++lane) largest = max(largest, of<u32>(lanes, lane));
    for (int lane = 0; lane < WARP; ++lane) of<u32>(lanes, lane) = largest;
  };
  converge(reduce, &value);
  return value;
}

u32 pack_bf16(float first, float second) { return to_bf16(first) | static_cast<u32>(to_bf16(second)) << 16; }
u32 pack_f16(float first, float second) { return to_f16(first) | static_cast<u32>(to_f16(second)) << 16; }
float2 unpack_f16(u32 pair) { return {from_f16(pair), from_f16(pair >> 16)}; }

// A subnormal bf16 is a normal double, and a processor multiplies those far faster.
u32 fma_bf16(u32 a, u32 b, u32 c) {
  const auto at = [&](int shift) {
    return static_cast<double>(from_bf16(a >> shift)) * from_bf16(b >> shift) + from_bf16(c >> shift);
  };
  return pack_bf16(at(0), at(16));
}

u32 affine_bf16(u32 pair, u32 line) { return fma_bf16(pair, (line & 0xffff) * 0x10001, (line >> 16) * 0x10001); }

void mma_f16(float (&c)[4], uint4 a, u32 b_low, u32 b_high) { mma<from_f16>(c, a, b_low, b_high); }
void mma_bf16(float (&c)[4], uint4 a, u32 b_low, u32 b_high) { mma<from_bf16>(c, a, b_low, b_high); }
uint4 load_matrices(const uint4* row) { return ldmatrix<false>(row); }
uint4 load_matrices_transposed(const uint4* row) { return ldmatrix<true>(row); }

void start_copy(uint4* shared, const uint4* global, bool is_valid) {
  trap_unless_aligned(shared);
  trap_unless_aligned(global);
  defer_copy(shared, is_valid ? global : nullptr);
}
