// The inline PTX that all GPUs run. Each function has a C++ twin in emulator/intrinsics.h.
#pragma once
#include "types.cuh"

#ifndef EMULATED

DEVICE uint4* dynamic_shared_memory() {
  extern __shared__ uint4 memory[];
  return memory;
}

// Every thread of every kernel calls this once, with its whole warp. From sm_90 on, a kernel may
// start while earlier ones still run, so before this call it may touch only weights and shared
// memory. The host turns the comments into instructions for the GPUs that have them.
DEVICE void await_inputs() {
  asm volatile("// From sm_90: griddepcontrol.launch_dependents;" : : : "memory");
  asm volatile("// From sm_90: griddepcontrol.wait;" : : : "memory");
}

// Loads weights past the L1 cache, since each is read once. No kernel of the step may write them.
DEVICE uint4 load_weights(const uint4* global) {
  uint4 words;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(__cvta_generic_to_global(global)));
  return words;
}

// Follows an address that the host has stored in the device's memory.
DEVICE const uint4* follow(u64 address) { return reinterpret_cast<const uint4*>(address); }

// Starts to bring the line at this address into the L2 cache.
DEVICE void prefetch(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(global)));
}

// Adds one to a counter in global memory, and returns its old value. With a barrier before and
// after it, a block sees all that the blocks which counted earlier have written.
DEVICE int count_arrival(int* counter) {
  int earlier;
  asm volatile("atom.add.acq_rel.gpu.global.s32 %0, [%1], 1;"
               : "=r"(earlier)
               : "l"(__cvta_generic_to_global(counter))
               : "memory");
  return earlier;
}

// Hides where a value comes from. The compiler then keeps it in a register, instead of computing it
// again in every turn of a loop.
DEVICE u32 held(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

DEVICE const uint4* held(const uint4* global) {
  asm volatile("" : "+l"(global));
  return global;
}

// Keeps the assembler from moving later loads above this, for which it would run out of registers.
// It has no effect on the results. The whole warp must call it.
DEVICE void limit_lookahead() { asm volatile("bar.warp.sync 0xffffffff;"); }

// Packs two 16-bit numbers into one word, with the first in its low half.
DEVICE u32 pack_bf16(float first, float second) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

DEVICE u32 pack_f16(float first, float second) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

DEVICE float2 unpack_f16(u32 pair) {
  float2 values;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(values.x), "=f"(values.y)
      : "r"(pair));
  return values;
}

// a * b + c on pairs of bf16.
DEVICE u32 fma_bf16(u32 a, u32 b, u32 c) {
  u32 pair;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

// Multiplies both bf16 of `pair` by the low one of `line`, and adds the high one. The assembler
// makes one instruction of it, which keeps subnormal numbers.
DEVICE u32 affine_bf16(u32 pair, u32 line) {
  u32 result;
  asm("{ .reg .b16 m, c; .reg .b32 mm, cc; mov.b32 {m, c}, %2; mov.b32 mm, {m, m}; mov.b32 cc, {c, c}; "
      "fma.rn.bf16x2 %0, %1, mm, cc; }"
      : "=r"(result)
      : "r"(pair), "r"(line));
  return result;
}

// Does what __byte_perm does, but a selector's top bit makes it give the sign of its byte eight
// times over. That is zero for a byte below 128.
DEVICE u32 select_bytes(u32 low, u32 high, u32 selectors) {
  u32 bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
  return bytes;
}

DEVICE float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// c += a · b for a warp, where a is 16×16 and b is 16×8. With row = lane / 4 and pair = 2 * (lane %
// 4), a lane holds
//   a[row][pair..], a[row + 8][pair..], a[row][pair + 8..], a[row + 8][pair + 8..],
//   b[pair..][row], b[pair + 8..][row], and
//   c[row][pair], c[row][pair + 1], c[row + 8][pair], c[row + 8][pair + 1].
#define DEFINE_MMA(type)                                                             \
  DEVICE void mma_##type(float (&c)[4], uint4 a, u32 b_low, u32 b_high) {            \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." #type "." #type            \
                 ".f32 "                                                             \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"   \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                    \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high)); \
  }
DEFINE_MMA(f16)
DEFINE_MMA(bf16)

DEVICE u32 shared_address(const uint4* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

// Loads four 8×8 matrices from shared memory. Lane 8m + r gives row r of matrix m, and gets
// [row][pair..] of each.
DEVICE uint4 load_matrices(const uint4* row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(shared_address(row))
               : "memory");
  return words;
}

// Loads as load_matrices does, but a lane gets [pair..][row] of each matrix.
DEVICE uint4 load_matrices_transposed(const uint4* row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(shared_address(row))
               : "memory");
  return words;
}

// Starts a copy to shared memory. Unless `is_valid`, it reads nothing and writes zeros.
DEVICE void start_copy(uint4* shared, const uint4* global, bool is_valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(shared)), "l"(__cvta_generic_to_global(global)), "r"(is_valid ? 16 : 0)
               : "memory");
}

// Waits for this thread's copies only.
DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" : : : "memory"); }

// Makes a group of the copies that this thread has started since its last group.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }

// Waits for all of this thread's groups but the newest PENDING.
template <int PENDING>
DEVICE void wait_for_groups() {
  asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}

#endif
