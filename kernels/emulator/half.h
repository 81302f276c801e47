// The two 16-bit floating-point formats, rounding to nearest even.
#pragma once
#include <bit>
#include <cmath>
#include <cstdint>

namespace emulator {

inline float from_bf16(uint16_t bits) { return std::bit_cast<float>(static_cast<uint32_t>(bits) << 16); }

inline uint16_t to_bf16(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// It has no branches, so that loops over it are vectorized.
inline float from_f16(uint16_t bits) {
  const int32_t sign = bits >> 15 << 31, magnitude = bits & 0x7fff;
  const int32_t is_tiny = -(magnitude < 0x400), is_special = -(magnitude >= 0x7c00);
  const int32_t normal = ((magnitude << 13) + (112 << 23)) | (is_special & 0x7f800000);
  const int32_t tiny = std::bit_cast<int32_t>(magnitude * 0x1p-24f);
  return std::bit_cast<float>(sign | (tiny & is_tiny) | (normal & ~is_tiny));
}

inline uint16_t to_f16(float value) {
  const uint16_t sign = std::signbit(value) << 15;
  const float magnitude = std::fabs(value);
  if (std::isnan(value)) return 0x7fff;
  if (magnitude >= 65520.0f) return sign | 0x7c00;
  if (magnitude < 0x1p-14f) return sign | static_cast<uint16_t>(std::nearbyint(magnitude * 0x1p24f));
  const uint32_t bits = std::bit_cast<uint32_t>(magnitude) - (112 << 23);
  return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}

}  // namespace emulator
