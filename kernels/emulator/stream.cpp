#include "stream.h"

#include <set>
#include <utility>

namespace emulator {
namespace {

std::set<Stream*>& streams = *new std::set<Stream*>;
thread_local Stream* capturing = nullptr;

}  // namespace

thread_local Context* current_context = nullptr;

std::mutex& global_lock() {
  static std::mutex lock;
  return lock;
}

Context& usable_context() {
  require(current_context, INVALID_CONTEXT, "this thread has no context");
  require(current_context->failure == SUCCESS, current_context->failure, "");
  return *current_context;
}

Stream::Stream() : context(usable_context()) { streams.insert(this); }

Stream::~Stream() {
  drain();
  streams.erase(this);
}

Stream& Stream::checked(Stream* stream) {
  require(streams.contains(stream), INVALID_VALUE, "this is the default stream, or none");
  require(&stream->context == &usable_context(), INVALID_CONTEXT, "the stream is another context's");
  return *stream;
}

void Stream::synchronize_all() {
  forbid_during_capture();
  for (Stream* stream : streams) stream->drain();
}

void Stream::enqueue(Work work) {
  require(!is_capture_spoilt, CAPTURE_INVALIDATED, "the capture has already failed");
  (captured ? *captured : pending).push_back(std::move(work));
}

void Stream::drain() {
  for (const Work& work : std::exchange(pending, {})) {
    try {
      if (context.failure == SUCCESS) work();
    } catch (const Refusal& refusal) {
      if (!refusal.reason.empty()) std::fprintf(stderr, "emulator: %s\n", refusal.reason.c_str());
      context.failure = refusal.result;
    }
  }
}

void Stream::synchronize() {
  forbid_during_capture();
  drain();
  usable_context();
}

void Stream::begin_capture() {
  require(!captured && !capturing, ILLEGAL_STATE, "a capture is already under way");
  captured.emplace();
  capturing = this;
}

Graph Stream::end_capture() {
  require(capturing == this, ILLEGAL_STATE, "this thread is not capturing this stream");
  capturing = nullptr;
  Graph graph = *std::exchange(captured, std::nullopt);
  require(!std::exchange(is_capture_spoilt, false), CAPTURE_INVALIDATED, "the capture failed");
  return graph;
}

void Stream::forbid_during_capture() {
  if (!capturing) return;
  capturing->is_capture_spoilt = true;
  throw Refusal{CAPTURE_UNSUPPORTED, "this is not allowed during a capture"};
}

}  // namespace emulator
