// Where keys and values live: in each layer, f16 numbers as [page][KV head][keys,
// values][token][padded head]. At 8 bits they are bytes, each 128 more than a level, and each KV
// head ends with the f32 steps of its keys and values.
#pragma once
#include "chunks.cuh"

constexpr int PAGE_TOKENS = 32;

// Where a row of the batch belongs. A row that only pads the batch has a negative page.
struct Slot {
  int position;
  int page;
};

// A row is one token's key or value in one head.
constexpr int PAGE_ROWS = 2 * PAGE_TOKENS;

// The index, in units of 16 bytes, of one head's keys in one page. Its values follow them.
DEVICE u64 head_of_page(int page, int kv_head, int kv_heads, int head_chunks, bool is_8_bit) {
  const int units = is_8_bit ? PAGE_ROWS * head_chunks / 2 + PAGE_ROWS / 4 : PAGE_ROWS * head_chunks;
  return (static_cast<u64>(page) * kv_heads + kv_head) * units;
}

// The index, among a head's f32 numbers, of a row's step.
DEVICE int step_of_row(int row, int head_chunks) { return PAGE_ROWS * head_chunks * CHUNK / 4 + row; }

constexpr float BYTE_LEVELS = 127.0f;

// Quantizes a chunk to 8 bits. `inverse` is one over the step between two levels.
DEVICE uint2 to_bytes(const Chunk& chunk, float inverse) {
  u32 words[2] = {};
#pragma unroll
  for (int i = 0; i < CHUNK; ++i) {
    const float level = fminf(fmaxf(chunk.at[i] * inverse, -BYTE_LEVELS), BYTE_LEVELS);
    words[i / 4] |= static_cast<u32>(level + 128.5f) << i % 4 * 8;
  }
  return {words[0], words[1]};
}

DEVICE uint4 bytes_to_f16(uint2 bytes, float step) {
  const auto number = [&](u32 word, int i) { return (static_cast<float>(word >> i * 8 & 0xff) - 128.0f) * step; };
  const auto pair = [&](u32 word, int i) { return pack_f16(number(word, i), number(word, i + 1)); };
  return {pair(bytes.x, 0), pair(bytes.x, 2), pair(bytes.y, 0), pair(bytes.y, 2)};
}

// The elements of a head that one chunk of its padded form holds. `count` may be anything from
// negative to large.
struct Slice {
  int first;
  int count;
};

// Each half of a head is padded by itself, so that RoPE pairs whole chunks.
DEVICE Slice slice_of_head(int chunk, int head_chunks, int head_size) {
  const int half_chunks = head_chunks / 2, within_half = chunk % half_chunks * CHUNK;
  return {chunk / half_chunks * (head_size / 2) + within_half, head_size / 2 - within_half};
}
