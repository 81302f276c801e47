// Kernels move eight numbers at a time, which is one 16-byte access at 16 bits and two at 32.
#pragma once
#include "ptx.cuh"

constexpr int CHUNK = 8;

struct alignas(16) Chunk {
  float at[CHUNK];
};

DEVICE float2 unpack_bf16(u32 pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)}; }

DEVICE Chunk from_bf16(uint4 words) {
  const float2 a = unpack_bf16(words.x), b = unpack_bf16(words.y), c = unpack_bf16(words.z), d = unpack_bf16(words.w);
  return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
}

DEVICE uint4 to_bf16(const Chunk& chunk) {
  const float* x = chunk.at;
  return {pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]), pack_bf16(x[4], x[5]), pack_bf16(x[6], x[7])};
}

constexpr float F16_LIMIT = 65504.0f;

// The result is finite even for a NaN, so that attention can mask a position by giving it no
// weight.
DEVICE uint4 to_finite_f16(const Chunk& chunk) {
  const auto clamp = [&](int i) { return fminf(fmaxf(chunk.at[i], -F16_LIMIT), F16_LIMIT); };
  const auto pack = [&](int i) { return pack_f16(clamp(i), clamp(i + 1)); };
  return {pack(0), pack(2), pack(4), pack(6)};
}

// Only odd shapes, which real models do not have, fail this and go element by element.
DEVICE bool is_whole_chunk(int column, int count) { return column % CHUNK == 0 && count >= CHUNK; }

DEVICE Chunk load(const float* aligned) {
  const float4 a = reinterpret_cast<const float4*>(aligned)[0], b = reinterpret_cast<const float4*>(aligned)[1];
  return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

// Loads at most `count` numbers, and fills the rest of the chunk with zeros.
DEVICE Chunk load(Rows rows, int row, int column, int count = CHUNK) {
  const u64 first = static_cast<u64>(row) * rows.stride + column;
  const float* full = static_cast<const float*>(rows.data);
  const unsigned short* half = static_cast<const unsigned short*>(rows.data);
  if (is_whole_chunk(column, count)) {
    return rows.is_full ? load(full + first) : from_bf16(*reinterpret_cast<const uint4*>(half + first));
  }
  Chunk chunk = {};
#pragma unroll
  for (int i = 0; i < CHUNK; ++i) {
    if (i < count) chunk.at[i] = rows.is_full ? full[first + i] : unpack_bf16(half[first + i]).x;
  }
  return chunk;
}

DEVICE void store(Rows rows, int row, int column, const Chunk& chunk, int count = CHUNK) {
  const u64 first = static_cast<u64>(row) * rows.stride + column;
  float* full = static_cast<float*>(rows.data);
  unsigned short* half = static_cast<unsigned short*>(rows.data);
  const float* x = chunk.at;
  if (!is_whole_chunk(column, count)) {
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) {
      if (i < count && rows.is_full) full[first + i] = x[i];
      if (i < count && !rows.is_full) half[first + i] = static_cast<unsigned short>(pack_bf16(x[i], 0.0f));
    }
  } else if (rows.is_full) {
    float4* vectors = reinterpret_cast<float4*>(full + first);
    vectors[0] = {x[0], x[1], x[2], x[3]};
    vectors[1] = {x[4], x[5], x[6], x[7]};
  } else {
    *reinterpret_cast<uint4*>(half + first) = to_bf16(chunk);
  }
}

DEVICE float number(Rows rows, int row, int column) { return load(rows, row, column, 1).at[0]; }
DEVICE void store_number(Rows rows, int row, int column, float value) { store(rows, row, column, {{value}}, 1); }

DEVICE float silu(float x) { return x / (1.0f + expf(-x)); }
DEVICE float gelu(float x) { return x / (1.0f + expf(-1.5957691f * (x + 0.044715f * x * x * x))); }
DEVICE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

// Applies `function` to the corresponding numbers of some chunks.
template <class Function, class... Chunks>
DEVICE Chunk map(Function function, const Chunks&... chunks) {
  Chunk result;
#pragma unroll
  for (int i = 0; i < CHUNK; ++i) result.at[i] = function(chunks.at[i]...);
  return result;
}

DEVICE Chunk operator+(const Chunk& a, const Chunk& b) {
  return map([](float x, float y) { return x + y; }, a, b);
}

DEVICE Chunk operator*(const Chunk& a, const Chunk& b) {
  return map([](float x, float y) { return x * y; }, a, b);
}

DEVICE Chunk operator*(const Chunk& a, float factor) {
  return map([=](float x) { return x * factor; }, a);
}

DEVICE float largest_magnitude(const Chunk& chunk) {
  float largest = 0.0f;
#pragma unroll
  for (int i = 0; i < CHUNK; ++i) largest = fmaxf(largest, fabsf(chunk.at[i]));
  return largest;
}

DEVICE float sum_of_squares(const Chunk& chunk) {
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < CHUNK; ++i) sum += chunk.at[i] * chunk.at[i];
  return sum;
}
