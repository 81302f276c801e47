#include "twins.h"

#include <cstring>
#include <tuple>
#include <type_traits>

#include "intrinsics.h"
#include "memory.h"

// The kernels must come after the built-ins.
#include "../all.cu"

namespace emulator {
namespace {

template <class T>
Parameter describe() {
  const char* type = std::is_pointer_v<T>          ? "u64"
                     : std::is_floating_point_v<T> ? "f32"
                     : std::is_integral_v<T>       ? "u32"
                                                   : "b8";
  return {type, sizeof(T), alignof(T)};
}

template <class T>
T* reachable(T* device) {
  return device ? static_cast<T*>(device_bytes(reinterpret_cast<DeviceAddress>(device), 0)) : nullptr;
}

template <class T>
T unpack(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  if constexpr (std::is_pointer_v<T>) value = reachable(value);
  if constexpr (std::is_same_v<T, Rows>) value.data = reachable(value.data);
  return value;
}

template <auto KERNEL_FUNCTION, class... Arguments>
Twin twin(const char* name, void (*)(Arguments...)) {
  const auto bind = [](const std::vector<const char*>& bytes) -> std::function<void()> {
    auto next = bytes.begin();
    // Braces evaluate from left to right.
    const std::tuple<Arguments...> arguments{unpack<Arguments>(*next++)...};
    return [arguments] { std::apply(KERNEL_FUNCTION, arguments); };
  };
  return {name, {describe<Arguments>()...}, bind};
}

}  // namespace

const std::vector<Twin>& twins() {
#define TWIN(name) twin<::name>(#name, ::name)
  static const std::vector<Twin> all = {
#include "twins.inc"
  };
  return all;
}

}  // namespace emulator
