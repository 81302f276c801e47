// Runs one block of a kernel, with a fiber for each thread.
#pragma once
#include <functional>

struct dim3 {
  unsigned x, y, z;
};

extern dim3 threadIdx, blockIdx, gridDim;

namespace emulator {

constexpr int LANES = 32;
constexpr int MAX_THREADS = 1024;

enum class Order { FORWARD, BACKWARD };

// Each warp runs as far as it can before the next one starts, which is the worst case for a missing
// barrier.
void run_block(const std::function<void()>& kernel, int threads, Order order);

// The functions below are called by the running thread.

// Gets each lane's operands, and writes each lane's results into them.
using WarpOperation = void (*)(void* const* lanes);

// Returns once the whole warp has arrived and `operation` has run.
void converge(WarpOperation operation, void* operands);

// `site` tells barriers apart.
void wait_for_block(int site);

// Holds back a copy of 16 bytes until the thread waits for it. A null `from` stands for zeros.
void defer_copy(void* to, const void* from);
void complete_copies();

}  // namespace emulator
