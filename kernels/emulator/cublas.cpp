// The entry points of cuBLAS that reflexd uses, for the one kind of product that it asks for.
#include "half.h"
#include "memory.h"
#include "stream.h"

using namespace emulator;

namespace {

enum Status { STATUS_SUCCESS = 0, STATUS_INVALID_VALUE = 7 };
enum Operation { AS_IT_IS = 0, TRANSPOSED = 1 };
enum DataType { F32 = 0, BF16 = 14 };
enum ComputeType { COMPUTE_F32 = 68 };
enum Property { MAJOR_VERSION = 0 };

struct Handle {
  Stream* stream = nullptr;
  bool has_workspace = false;
};

template <class Body>
Status call_blas(const char* name, Body body) {
  return call(name, body) == SUCCESS ? STATUS_SUCCESS : STATUS_INVALID_VALUE;
}

// A column-major matrix in device memory.
template <class T>
T* matrix(DeviceAddress address, size_t rows, size_t columns, size_t stride) {
  return static_cast<T*>(device_bytes(address, ((columns - 1) * stride + rows) * sizeof(T)));
}

float dot(const uint16_t* a, const uint16_t* b, size_t length) {
  float sum = 0.0f;
#pragma omp simd reduction(+ : sum)
  for (size_t i = 0; i < length; ++i) sum += from_bf16(a[i]) * from_bf16(b[i]);
  return sum;
}

}  // namespace

extern "C" {

Status cublasGetProperty(Property property, int* value) {
  return call_blas(__func__, [&] { *value = property == MAJOR_VERSION ? 13 : 0; });
}

Status cublasCreate_v2(Handle** handle) {
  return call_blas(__func__, [&] {
    usable_context();
    Stream::forbid_during_capture();
    *handle = new Handle;
  });
}

Status cublasDestroy_v2(Handle* handle) {
  return call_blas(__func__, [&] { delete handle; });
}

// As in cuBLAS, this resets the workspace.
Status cublasSetStream_v2(Handle* handle, Stream* stream) {
  return call_blas(__func__, [&] { *handle = {stream, false}; });
}

Status cublasSetWorkspace_v2(Handle* handle, DeviceAddress workspace, size_t bytes) {
  return call_blas(__func__, [&] { handle->has_workspace = device_bytes(workspace, bytes) != nullptr; });
}

Status cublasSetMathMode(Handle*, int) {
  return call_blas(__func__, [] {});
}

// c = aᵀ · b.
Status cublasGemmEx(Handle* handle, Operation a_operation, Operation b_operation, int m, int n, int k,
                    const float* alpha, DeviceAddress a, DataType a_type, int a_stride, DeviceAddress b,
                    DataType b_type, int b_stride, const float* beta, DeviceAddress c, DataType c_type, int c_stride,
                    ComputeType compute_type, int /* algorithm */) {
  return call_blas(__func__, [&] {
    const bool is_emulated = a_operation == TRANSPOSED && b_operation == AS_IT_IS && a_type == BF16 && b_type == BF16 &&
                             (c_type == BF16 || c_type == F32) && compute_type == COMPUTE_F32 && *alpha == 1 &&
                             *beta == 0;
    require(is_emulated, INVALID_VALUE, "this kind of product is not emulated");
    require(m > 0 && n > 0 && k > 0 && a_stride >= k && b_stride >= k && c_stride >= m, INVALID_VALUE,
            "bad dimensions");
    // Without a workspace cuBLAS may allocate one.
    if (!handle->has_workspace) Stream::forbid_during_capture();
    Stream::checked(handle->stream).enqueue([=] {
      const auto *left = matrix<uint16_t>(a, k, m, a_stride), *right = matrix<uint16_t>(b, k, n, b_stride);
      float* const full = c_type == F32 ? matrix<float>(c, m, n, c_stride) : nullptr;
      uint16_t* const half = c_type == BF16 ? matrix<uint16_t>(c, m, n, c_stride) : nullptr;
      for (size_t row = 0; row < size_t(m); ++row) {
        for (size_t column = 0; column < size_t(n); ++column) {
          const float sum = dot(left + row * a_stride, right + column * b_stride, k);
          if (full) full[column * c_stride + row] = sum;
          if (half) half[column * c_stride + row] = to_bf16(sum);
        }
      }
    });
  });
}

}  // extern "C"
