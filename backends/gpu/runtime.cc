#include "gpu/runtime.h"

#include <link.h>

#include <atomic>
#include <cstring>
#include <deque>
#include <mutex>
#include <set>

namespace narrowcast::gpu {
namespace {

using VendorEvent = NC_API(Event_t);

struct DeviceRecord {
  DeviceFacts facts;
  std::mutex lock;
  // In pinned host memory, so that looking at it never waits for the device.
  std::atomic<int32_t*> fault = nullptr;
};

std::deque<DeviceRecord>& records() {
  static auto* const all = new std::deque<DeviceRecord>;
  return *all;
}

// The runtime keeps a failure for whoever asks next, who may be PyTorch.
void forget_error() { static_cast<void>(NC_API(GetLastError)()); }

// PyTorch's streams and memory mean nothing to a second copy of the runtime.
void refuse_second_runtime() {
  if (vendor::kRuntimeLibrary.empty()) return;
  std::set<std::string> copies;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* found) {
        const char* file = std::strrchr(library->dlpi_name, '/');
        if (file != nullptr && std::string_view(file + 1).starts_with(vendor::kRuntimeLibrary)) {
          static_cast<std::set<std::string>*>(found)->insert(library->dlpi_name);
        }
        return 0;
      },
      &copies);
  if (copies.size() < 2) return;
  throw Failure(NC_FAILED, "two copies of the runtime are loaded; build against PyTorch's: " +
                               *copies.begin() + " and " + *copies.rbegin());
}

DeviceFacts ask_facts(int device) {
  vendor::Properties properties{};
  check(NC_API(GetDeviceProperties)(&properties, device), "describing a device");
  return {.name = properties.name,
          .architecture = vendor::architecture(properties),
          .lanes = properties.warpSize,
          .compute_units = properties.multiProcessorCount,
          .memory_bytes = properties.totalGlobalMem,
          .cache_bytes = vendor::cache_bytes(properties, device)};
}

VendorStream stream_of(nc_stream stream) { return static_cast<VendorStream>(stream); }
VendorEvent event_of(nc_event event) { return static_cast<VendorEvent>(event); }

nc_status describe(int32_t device, nc_device_info* info, nc_error* error) {
  return guarded(error, [&] {
    const DeviceFacts& facts = facts_of(device);
    info->memory_bytes = facts.memory_bytes;
    info->cache_bytes = facts.cache_bytes;
    std::snprintf(info->name, NC_TEXT_SIZE, "%s", facts.name.c_str());
    // A number after the name tells one device from another, and not one model.
    std::snprintf(info->model, NC_TEXT_SIZE, "%s (%s, %d lanes)",
                  facts.name.substr(0, facts.name.find(" #")).c_str(), facts.architecture.c_str(),
                  facts.lanes);
  });
}

nc_status allocate(int32_t device, size_t bytes, void** memory, nc_error* error) {
  return on_device(device, error, [&] {
    const RelaxedCapture relaxed;
    check(NC_API(Malloc)(memory, bytes), "allocating");
  });
}

nc_status release(int32_t device, void* memory, nc_error* error) {
  return on_device(device, error, [&] {
    // No vendor promises that freeing waits.
    check(NC_API(DeviceSynchronize)(), "waiting for the device");
    check(NC_API(Free)(memory), "freeing");
  });
}

nc_status copy(int32_t device, nc_stream stream, void* to, const void* from, size_t bytes,
               int32_t direction, nc_error* error) {
  return on_device(device, error, [&] {
    if (direction < NC_HOST_TO_DEVICE || direction > NC_DEVICE_TO_DEVICE) {
      decline("unknown direction");
    }
    const auto kind = direction == NC_HOST_TO_DEVICE   ? NC_API(MemcpyHostToDevice)
                      : direction == NC_DEVICE_TO_HOST ? NC_API(MemcpyDeviceToHost)
                                                       : NC_API(MemcpyDeviceToDevice);
    check(NC_API(MemcpyAsync)(to, from, bytes, kind, stream_of(stream)), "copying");
  });
}

nc_status fill(int32_t device, nc_stream stream, void* to, uint8_t byte, size_t bytes,
               nc_error* error) {
  return on_device(device, error, [&] {
    check(NC_API(MemsetAsync)(to, byte, bytes, stream_of(stream)), "filling");
  });
}

nc_status stream_create(int32_t device, nc_stream* stream, nc_error* error) {
  return on_device(device, error, [&] {
    VendorStream created = nullptr;
    check(NC_API(StreamCreateWithFlags)(&created, NC_API(StreamNonBlocking)), "creating a stream");
    *stream = created;
  });
}

nc_status stream_destroy(int32_t device, nc_stream stream, nc_error* error) {
  return on_device(device, error,
                   [&] { check(NC_API(StreamDestroy)(stream_of(stream)), "destroying a stream"); });
}

nc_status stream_synchronize(int32_t device, nc_stream stream, nc_error* error) {
  return on_device(device, error, [&] {
    check(NC_API(StreamSynchronize)(stream_of(stream)), "running the stream's work");
    report_fault(device);
  });
}

nc_status stream_wait(int32_t device, nc_stream stream, nc_event event, nc_error* error) {
  return on_device(device, error, [&] {
    check(NC_API(StreamWaitEvent)(stream_of(stream), event_of(event), 0), "waiting for an event");
  });
}

nc_status stream_capturing(int32_t device, nc_stream stream, int32_t* capturing, nc_error* error) {
  return on_device(device, error, [&] { *capturing = is_captured(stream_of(stream)) ? 1 : 0; });
}

nc_status event_create(int32_t device, nc_event* event, nc_error* error) {
  return on_device(device, error, [&] {
    VendorEvent created = nullptr;
    check(NC_API(EventCreate)(&created), "creating an event");
    *event = created;
  });
}

nc_status event_destroy(int32_t device, nc_event event, nc_error* error) {
  return on_device(device, error,
                   [&] { check(NC_API(EventDestroy)(event_of(event)), "destroying an event"); });
}

nc_status event_record(int32_t device, nc_event event, nc_stream stream, nc_error* error) {
  return on_device(device, error, [&] {
    check(NC_API(EventRecord)(event_of(event), stream_of(stream)), "recording an event");
  });
}

nc_status event_query(int32_t device, nc_event event, int32_t* reached, nc_error* error) {
  return on_device(device, error, [&] {
    const RelaxedCapture relaxed;
    *reached = is_ready(NC_API(EventQuery)(event_of(event)), "querying an event") ? 1 : 0;
  });
}

nc_status event_elapsed(int32_t device, nc_event start, nc_event end, double* seconds,
                        nc_error* error) {
  return on_device(device, error, [&] {
    check(NC_API(EventSynchronize)(event_of(end)), "running the stream's work");
    float milliseconds = 0;
    check(NC_API(EventElapsedTime)(&milliseconds, event_of(start), event_of(end)), "timing");
    *seconds = milliseconds / 1e3;
  });
}

}  // namespace

void check(VendorError result, const char* what) {
  if (result == NC_API(Success)) return;
  forget_error();
  throw Failure(result == NC_API(ErrorMemoryAllocation) ? NC_OUT_OF_MEMORY : NC_FAILED,
                std::string(what) + ": " + NC_API(GetErrorString)(result));
}

bool is_ready(VendorError result, const char* what) {
  if (result == NC_API(ErrorNotReady)) {
    forget_error();
    return false;
  }
  check(result, what);
  return true;
}

bool is_captured(VendorStream stream) {
  // The default stream cannot be captured, and asking fails while some other streams are.
  if (stream == nullptr) return false;
  auto status = NC_API(StreamCaptureStatusNone);
  check(NC_API(StreamIsCapturing)(stream, &status), "asking about capture");
  return status != NC_API(StreamCaptureStatusNone);
}

CurrentDevice::CurrentDevice(int device) {
  check(NC_API(GetDevice)(&previous_), "finding the current device");
  has_switched_ = previous_ != device;
  if (has_switched_) check(NC_API(SetDevice)(device), "choosing a device");
}

// These two undo a call that has just succeeded. If that fails the device is lost, and its next
// call says so.
CurrentDevice::~CurrentDevice() {
  if (has_switched_ && NC_API(SetDevice)(previous_) != NC_API(Success)) forget_error();
}

RelaxedCapture::~RelaxedCapture() {
  if (NC_API(ThreadExchangeStreamCaptureMode)(&mode_) != NC_API(Success)) forget_error();
}

RelaxedCapture::RelaxedCapture() {
  check(NC_API(ThreadExchangeStreamCaptureMode)(&mode_), "relaxing capture");
}

void open_devices() {
  refuse_second_runtime();
  int count = 0;
  check(NC_API(GetDeviceCount)(&count), "no device can be used");
  if (count == 0) throw Failure(NC_FAILED, "no device is visible");
  records().clear();
  for (int device = 0; device < count; ++device) records().emplace_back().facts = ask_facts(device);
}

const DeviceFacts& facts_of(int device) { return records().at(device).facts; }

int32_t* fault_word(int device) {
  DeviceRecord& record = records().at(device);
  const std::lock_guard guard(record.lock);
  if (record.fault == nullptr) {
    const RelaxedCapture relaxed;
    void* memory = nullptr;
    check(vendor::allocate_pinned(&memory, sizeof(int32_t)), "allocating pinned memory");
    record.fault = new (memory) int32_t(kNoFault);
  }
  return record.fault;
}

void report_fault(int device) {
  int32_t* word = records().at(device).fault;
  if (word == nullptr || std::atomic_ref(*word).load() == kNoFault) return;
  throw Failure(NC_FAILED,
                std::atomic_ref(*word).exchange(kNoFault) == kBadToken
                    ? "an earlier op met a token id outside the vocabulary"
                    : "an earlier grouped GEMM met bad offsets; the ends of the groups must never "
                      "fall, from 0 to a last that is the size of the grouped axis");
}

nc_device_table device_table(const char* kind) {
  nc_device_table table{};
  table.size = sizeof table;
  table.kind = kind;
  table.count = [](int32_t* count, nc_error*) -> nc_status {
    *count = static_cast<int32_t>(records().size());
    return NC_OK;
  };
  table.describe = describe;
  table.parallelism = [](int32_t device) { return records()[device].facts.compute_units; };
  table.allocate = allocate;
  table.release = release;
  table.copy = copy;
  table.fill = fill;
  table.stream_create = stream_create;
  table.stream_destroy = stream_destroy;
  table.stream_synchronize = stream_synchronize;
  table.stream_wait = stream_wait;
  table.stream_capturing = stream_capturing;
  table.event_create = event_create;
  table.event_destroy = event_destroy;
  table.event_record = event_record;
  table.event_query = event_query;
  table.event_elapsed = event_elapsed;
  add_collectives(table);
  return table;
}

}  // namespace narrowcast::gpu
