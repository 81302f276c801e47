// The entry points of libcuda that reflexd uses, under the names and signatures of cuda.h.
//
// Work runs only when something waits for it. A copy from pageable memory fails, as does waiting or
// allocating during a capture. Of CUDA_VISIBLE_DEVICES, only an empty value is understood, and it
// hides both devices.
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "memory.h"
#include "module.h"

using namespace emulator;

namespace {

// The two devices differ only in the order of their blocks, warps and lanes. They share one memory.
Context contexts[] = {{Order::FORWARD}, {Order::BACKWARD}};

enum DeviceAttribute { MULTIPROCESSORS = 16, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 };
enum FunctionAttribute { MAX_DYNAMIC_SHARED_BYTES = 8, PREFERRED_SHARED_CARVEOUT = 9 };
enum EventFlag { DISABLE_TIMING = 2 };
enum LaunchOption : uintptr_t { END = 0, ARGUMENT_BUFFER = 1, ARGUMENT_BUFFER_SIZE = 2 };

int checked_device(int device) {
  require(device >= 0 && device < std::ssize(contexts), INVALID_DEVICE, "");
  return device;
}

const char* describe(Result result) {
  switch (result) {
    case OUT_OF_MEMORY: return "out of memory";
    case NO_DEVICE: return "no CUDA-capable device is detected";
    case ILLEGAL_ADDRESS: return "an illegal memory access was encountered";
    default: return "the emulator refused a call";
  }
}

// An array of pointers, the other way to pass arguments, would not say how many there are.
std::string packed_arguments(void** pointers, void** options) {
  const auto is = [&](int index, LaunchOption option) { return reinterpret_cast<uintptr_t>(options[index]) == option; };
  require(!pointers && options && is(0, ARGUMENT_BUFFER) && is(2, ARGUMENT_BUFFER_SIZE) && is(4, END), INVALID_VALUE,
          "arguments must come as one buffer with its size");
  return {static_cast<const char*>(options[1]), *static_cast<const size_t*>(options[3])};
}

void before_allocating() {
  usable_context();
  Stream::forbid_during_capture();
}

}  // namespace

extern "C" {

Result cuInit(unsigned) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return call(__func__, [&] {
    require(!visible || *visible, NO_DEVICE, "");
    const std::string broken = setting("BREAK"), trace = setting("TRACE");
    require(broken.empty() || std::ranges::count(twins(), broken, &Twin::name), INVALID_VALUE,
            "there is no kernel " + broken);
    require(trace.empty() || access(trace.c_str(), W_OK) == 0, INVALID_VALUE, "cannot write the trace to " + trace);
  });
}

Result cuDriverGetVersion(int* version) {
  return call(__func__, [&] { *version = number_setting("DRIVER", "13000"); });
}

Result cuGetErrorString(Result result, const char** text) {
  return call(__func__, [&] { *text = describe(result); });
}

Result cuDeviceGetCount(int* count) {
  return call(__func__, [&] { *count = std::ssize(contexts); });
}

Result cuDeviceGet(int* device, int ordinal) {
  return call(__func__, [&] { *device = checked_device(ordinal); });
}

Result cuDeviceGetName(char* name, int capacity, int) {
  return call(__func__, [&] { std::snprintf(name, capacity, "Emulated device, not a GPU"); });
}

Result cuDeviceGetAttribute(int* value, DeviceAttribute attribute, int) {
  return call(__func__, [&] {
    const int capability = number_setting("CAPABILITY", "86");
    switch (attribute) {
      // There are few, so that short contexts are split as long ones are on a real chip.
      case MULTIPROCESSORS: *value = 8; break;
      case CAPABILITY_MAJOR: *value = capability / 10; break;
      case CAPABILITY_MINOR: *value = capability % 10; break;
      default: throw Refusal{INVALID_VALUE, "this attribute is not emulated"};
    }
  });
}

Result cuDevicePrimaryCtxRetain(Context** context, int device) {
  return call(__func__, [&] { *context = &contexts[checked_device(device)]; });
}

Result cuDevicePrimaryCtxRelease_v2(int device) {
  return call(__func__, [&] { checked_device(device); });
}

Result cuCtxSetCurrent(Context* context) {
  return call(__func__, [&] { current_context = context; });
}

Result cuMemGetInfo_v2(size_t* free, size_t* total) {
  return call(__func__, [&] {
    usable_context();
    *free = free_device_bytes();
    *total = total_device_bytes();
  });
}

Result cuMemAlloc_v2(DeviceAddress* address, size_t bytes) {
  return call(
      __func__,
      [&] {
        before_allocating();
        *address = allocate_device(bytes);
      },
      bytes);
}

Result cuMemFree_v2(DeviceAddress address) {
  return call(__func__, [&] {
    Stream::synchronize_all();
    free_device(address);
  });
}

Result cuMemHostAlloc(void** pointer, size_t bytes, unsigned) {
  return call(__func__, [&] {
    before_allocating();
    *pointer = allocate_pinned(bytes);
  });
}

Result cuMemFreeHost(void* pointer) {
  return call(__func__, [&] {
    Stream::synchronize_all();
    free_pinned(pointer);
  });
}

Result cuMemsetD8Async(DeviceAddress to, unsigned char value, size_t bytes, Stream* stream) {
  return call(__func__,
              [&] { Stream::checked(stream).enqueue([=] { std::memset(device_bytes(to, bytes), value, bytes); }); });
}

Result cuMemcpyHtoDAsync_v2(DeviceAddress to, const void* from, size_t bytes, Stream* stream) {
  const auto body = [&] {
    require_pinned(from, bytes);
    Stream::checked(stream).enqueue([=] { std::memcpy(device_bytes(to, bytes), from, bytes); }, true);
  };
  return call(__func__, body, bytes);
}

Result cuMemcpyDtoHAsync_v2(void* to, DeviceAddress from, size_t bytes, Stream* stream) {
  const auto body = [&] {
    require_pinned(to, bytes);
    Stream::checked(stream).enqueue([=] { std::memcpy(to, device_bytes(from, bytes), bytes); });
  };
  return call(__func__, body, bytes);
}

Result cuStreamCreate(Stream** stream, unsigned) {
  return call(__func__, [&] { *stream = new Stream; });
}

Result cuStreamDestroy_v2(Stream* stream) {
  return call(__func__, [&] { delete stream; });
}

Result cuStreamSynchronize(Stream* stream) {
  return call(__func__, [&] {
    // SKIP=wait:N leaves out the Nth wait.
    static int waits = 0;
    if (setting("SKIP") != "wait:" + std::to_string(++waits)) Stream::checked(stream).synchronize();
  });
}

Result cuEventCreate(Event** event, unsigned flags) {
  return call(__func__, [&] {
    usable_context();
    *event = new Event{!(flags & DISABLE_TIMING)};
  });
}

Result cuEventDestroy_v2(Event* event) {
  return call(__func__, [&] { delete event; });
}

Result cuEventRecord(Event* event, Stream* stream) {
  return call(__func__, [&] { Stream::checked(stream).record(*event); });
}

Result cuEventSynchronize(Event* event) {
  return call(__func__, [&] {
    Stream::forbid_during_capture();
    if (setting("SKIP") != "host-waits-for-event") event->reach();
    usable_context();
  });
}

Result cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  return call(__func__, [&] {
    Stream::forbid_during_capture();
    if (setting("SKIP") == (event->follows_a_copy ? "stream-waits-for-copy" : "stream-waits-for-kernel")) return;
    Stream::checked(stream).enqueue([event = *event] { event.reach(); });
  });
}

Result cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  return call(__func__, [&] {
    usable_context();
    require(start->is_timed && end->is_timed && start->time && end->time, INVALID_VALUE, "an event has no time");
    require(*start->time && *end->time, NOT_READY, "an event has not been reached");
    *milliseconds = std::chrono::duration<float, std::milli>(**end->time - **start->time).count();
  });
}

Result cuModuleLoadData(Module** module, const char* ptx) {
  return call(__func__, [&] {
    before_allocating();
    *module = new Module(ptx);
  });
}

Result cuModuleUnload(Module* module) {
  return call(__func__, [&] {
    Stream::synchronize_all();
    delete module;
  });
}

Result cuModuleGetFunction(Function** function, Module* module, const char* name) {
  return call(__func__, [&] { *function = &module->function(name); });
}

Result cuFuncSetAttribute(Function* function, FunctionAttribute attribute, int value) {
  return call(__func__, [&] {
    if (attribute == PREFERRED_SHARED_CARVEOUT) return;
    require(attribute == MAX_DYNAMIC_SHARED_BYTES, INVALID_VALUE, "this attribute is not emulated");
    function->allow_dynamic_shared(value);
  });
}

Result cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Function*, int /* threads */, size_t shared_bytes) {
  return call(__func__, [&] { *blocks = MAX_SHARED_BYTES / std::max<size_t>(shared_bytes, 8 << 10); });
}

Result cuLaunchKernel(Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                      unsigned block_y, unsigned block_z, unsigned shared_bytes, Stream* stream, void** pointers,
                      void** options) {
  return call(__func__, [&] {
    const dim3 grid = {grid_x, grid_y, grid_z}, block = {block_x, block_y, block_z};
    const Launch launch = {grid, block, shared_bytes, packed_arguments(pointers, options)};
    Stream::checked(stream).enqueue(function->prepare(launch, usable_context().order));
  });
}

Result cuStreamBeginCapture_v2(Stream* stream, int /* mode */) {
  return call(__func__, [&] { Stream::checked(stream).begin_capture(); });
}

Result cuStreamEndCapture(Stream* stream, Graph** graph) {
  return call(__func__, [&] { *graph = new Graph(Stream::checked(stream).end_capture()); });
}

Result cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, unsigned long long) {
  return call(__func__, [&] {
    before_allocating();
    *executable = new Graph(*graph);
  });
}

Result cuGraphLaunch(Graph* executable, Stream* stream) {
  return call(__func__, [&] {
    for (const Work& work : *executable) Stream::checked(stream).enqueue(work);
  });
}

Result cuGraphDestroy(Graph* graph) {
  return call(__func__, [&] { delete graph; });
}

Result cuGraphExecDestroy(Graph* executable) {
  return call(__func__, [&] { delete executable; });
}

}  // extern "C"
