// Q8_0 and Q4_0 weights, repacked at load (crates/cuda/src/matrix/pack.rs) in the order that a warp multiplies them.
//
// A tile has 16 rows and two blocks of 32 columns. A matrix is tiles in row-major order. In each block, lane 4r + c
// owns columns 8c to 8c + 7 of rows r and r + 8, and reads them with its neighbours in one contiguous access.
#pragma once
#include "chunks.cuh"

constexpr int TILE_ROWS = 16;
constexpr int BLOCK_COLUMNS = 32;
constexpr int TILE_COLUMNS = 2 * BLOCK_COLUMNS;

// A lane's share of one block: the levels as bf16, which holds them exactly, and the scales of rows r and r + 8.
struct BlockShare {
  uint4 upper;
  uint4 lower;
  float2 scales;
};

// Both formats avoid the slow integer conversion, by dropping a level into the mantissa of a power of two.
struct Q8Tile {
  // For each block and lane: eight bytes of row r and eight of row r + 8, each a level plus 128.
  uint4 levels[2][WARP];
  // For each r and block: two f16.
  uint2 scales[TILE_ROWS / 2];

  struct Share {
    uint4 levels[2];
    uint2 scales;

    DEVICE BlockShare block(int index) const {
      const uint4 words = levels[index];
      return {widen(words.x, words.y), widen(words.z, words.w), unpack_f16(index ? scales.y : scales.x)};
    }
  };

  DEVICE Share share(int lane) const { return {{levels[0][lane], levels[1][lane]}, scales[lane / 4]}; }

  DEVICE static uint4 widen(u32 first, u32 second) {
    constexpr u32 TWO_TO_THE_23 = 0x4b000000;
    const auto level = [](u32 word, int byte) {
      return __float_as_uint(__uint_as_float(__byte_perm(word, TWO_TO_THE_23, 0x7650 + byte)) - (0x1p23f + 128));
    };
    const auto pair = [&](u32 word, int byte) { return __byte_perm(level(word, byte), level(word, byte + 1), 0x7632); };
    return {pair(first, 0), pair(first, 2), pair(second, 0), pair(second, 2)};
  }
};

struct Q4Tile {
  // For each lane and block: a word for row r and one for row r + 8. Nibbles i and i + 4 are columns 2i and 2i + 1,
  // each a level plus 8.
  uint4 levels[WARP];
  uint2 scales[TILE_ROWS / 2];

  struct Share {
    uint4 levels;
    uint2 scales;

    DEVICE BlockShare block(int index) const {
      if (index) return {widen(levels.z), widen(levels.w), unpack_f16(scales.y)};
      return {widen(levels.x), widen(levels.y), unpack_f16(scales.x)};
    }
  };

  DEVICE Share share(int lane) const { return {levels[lane], scales[lane / 4]}; }

  DEVICE static uint4 widen(u32 word) {
    constexpr u32 BOTH_128 = 0x43004300, BOTH_ONE = 0x3f803f80, BOTH_MINUS_136 = 0xc308c308;
    const auto pair = [&](int i) {
      return fma_bf16((word >> 4 * i & 0x000f000f) | BOTH_128, BOTH_ONE, BOTH_MINUS_136);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }
};
