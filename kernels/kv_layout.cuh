// Where keys and values live: in each layer, f16 numbers as [page][KV head][keys, values][token][padded head].
#pragma once
#include "chunks.cuh"

constexpr int PAGE_TOKENS = 32;

// Where a row of the batch belongs. A row that only pads the batch has a negative page.
struct Slot {
  int position;
  int page;
};

// The index, in chunks, of one head's keys in one page. Its values follow them.
DEVICE u64 head_of_page(int page, int kv_head, int kv_heads, int head_chunks) {
  return (static_cast<u64>(page) * kv_heads + kv_head) * 2 * PAGE_TOKENS * head_chunks;
}

// The elements of a head that one chunk of its padded form holds. `count` may be anything from negative to large.
struct Slice {
  int first;
  int count;
};

// Each half of a head is padded by itself, so that RoPE pairs whole chunks.
DEVICE Slice slice_of_head(int chunk, int head_chunks, int head_size) {
  const int half_chunks = head_chunks / 2, within_half = chunk % half_chunks * CHUNK;
  return {chunk / half_chunks * (head_size / 2) + within_half, head_size / 2 - within_half};
}
