#include "block.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <span>
#include <vector>

#include "api.h"

dim3 threadIdx, blockIdx, gridDim;

namespace emulator {
namespace {

constexpr size_t STACK_BYTES = 64 << 10;
constexpr size_t COPY_BYTES = 16;

enum class State { NEW, AT_WARP_OPERATION, AT_BARRIER, DONE };

struct Copy {
  void* to;
  const void* from;
};

// `ucontext` only gives a fiber its stack. Switching with it would cost a system call each time.
struct Fiber {
  jmp_buf start;
  jmp_buf resume;
  bool has_stack = false;
  State state;
  WarpOperation operation;
  int barrier;
  std::vector<Copy> copies;
};

Fiber fibers[MAX_THREADS];
void* operands_of[MAX_THREADS];
// The odd size spreads the fibers' hottest lines over the cache's sets.
alignas(64) char stacks[MAX_THREADS][STACK_BYTES + 320];
jmp_buf scheduler;
const std::function<void()>* running_kernel;

Fiber& current() { return fibers[threadIdx.x]; }

// This frame never returns, so its start can be jumped to for every block.
void fiber_main() {
  if (_setjmp(current().start)) {
    (*running_kernel)();
    current().state = State::DONE;
  }
  _longjmp(scheduler, 1);
}

[[gnu::noinline]] void give_stack() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[threadIdx.x];
  context.uc_stack.ss_size = sizeof stacks[0];
  context.uc_link = nullptr;
  makecontext(&context, fiber_main, 0);
  current().has_stack = true;
  if (!_setjmp(scheduler)) setcontext(&context);
}

[[gnu::noinline]] void run_until_it_waits(int thread) {
  threadIdx = {static_cast<unsigned>(thread), 0, 0};
  if (!current().has_stack) give_stack();
  if (!_setjmp(scheduler)) _longjmp(current().state == State::NEW ? current().start : current().resume, 1);
}

[[gnu::noinline]] void park(State state) {
  current().state = state;
  if (!_setjmp(current().resume)) _longjmp(scheduler, 1);
}

int in_order(int index, int count, Order order) { return order == Order::FORWARD ? index : count - 1 - index; }

bool all_at_one_place(std::span<const Fiber> group) {
  const Fiber& first = group.front();
  return std::ranges::all_of(group, [&](const Fiber& fiber) {
    return fiber.state == first.state && (fiber.state != State::AT_BARRIER || fiber.barrier == first.barrier) &&
           (fiber.state != State::AT_WARP_OPERATION || fiber.operation == first.operation);
  });
}

void run_warp(int first, Order order) {
  const std::span<const Fiber> warp(fibers + first, LANES);
  while (true) {
    for (int lane = 0; lane < LANES; ++lane) run_until_it_waits(first + in_order(lane, LANES, order));
    if (!all_at_one_place(warp)) throw Refusal{LAUNCH_FAILED, "the lanes of a warp did not all reach one operation"};
    if (warp.front().state != State::AT_WARP_OPERATION) return;
    warp.front().operation(operands_of + first);
  }
}

}  // namespace

void run_block(const std::function<void()>& kernel, int threads, Order order) {
  running_kernel = &kernel;
  const std::span<Fiber> block(fibers, threads);
  for (Fiber& fiber : block) {
    fiber.state = State::NEW;
    fiber.copies.clear();
  }
  while (block.front().state != State::DONE) {
    const int warps = threads / LANES;
    for (int warp = 0; warp < warps; ++warp) run_warp(in_order(warp, warps, order) * LANES, order);
    if (!all_at_one_place(block)) throw Refusal{LAUNCH_FAILED, "the threads of a block did not all reach one barrier"};
  }
}

void converge(WarpOperation operation, void* operands) {
  current().operation = operation;
  operands_of[threadIdx.x] = operands;
  park(State::AT_WARP_OPERATION);
}

void wait_for_block(int site) {
  current().barrier = site;
  park(State::AT_BARRIER);
}

void defer_copy(void* to, const void* from) {
  // The copy may land at any time, so whoever still needs the old bytes must not find them.
  std::memset(to, 0xff, COPY_BYTES);
  current().copies.push_back({to, from});
}

void complete_copies() {
  constexpr char ZEROS[COPY_BYTES] = {};
  for (const Copy& copy : current().copies) std::memcpy(copy.to, copy.from ? copy.from : ZEROS, COPY_BYTES);
  current().copies.clear();
}

}  // namespace emulator
