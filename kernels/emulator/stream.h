// Contexts, streams and graphs. Work runs only when the host waits for it, which is the worst case for a missing wait.
#pragma once
#include <functional>
#include <optional>
#include <vector>

#include "api.h"
#include "block.h"

namespace emulator {

struct Context {
  Order order;
  // Once work has failed, every later call on the context fails the same way.
  Result failure = SUCCESS;
};

extern thread_local Context* current_context;

// Refuses a thread with no context, or with a failed one.
Context& usable_context();

using Work = std::function<void()>;
using Graph = std::vector<Work>;

class Stream {
 public:
  Stream();
  Stream(const Stream&) = delete;
  ~Stream();

  // Refuses the default stream, and a stream of another context.
  static Stream& checked(Stream* stream);

  // As freeing memory does.
  static void synchronize_all();

  void enqueue(Work work);
  void synchronize();
  void begin_capture();
  Graph end_capture();

  // Refuses a call that is not allowed while this thread captures, and spoils the capture.
  static void forbid_during_capture();

 private:
  void drain();

  Context& context;
  std::vector<Work> pending;
  std::optional<Graph> captured;
  bool is_capture_spoilt = false;
};

}  // namespace emulator
