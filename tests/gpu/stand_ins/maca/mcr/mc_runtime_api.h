// A stand-in: the emulator under the names that published MACA programs use.
#pragma once

#include "emulator/runtime.h"

using mcError_t = narrowcast::emulator::Error_t;
using mcStream_t = narrowcast::emulator::Stream_t;
using mcEvent_t = narrowcast::emulator::Event_t;
using mcDeviceProp_t = narrowcast::emulator::DeviceProp_t;
using mcStreamCaptureMode = narrowcast::emulator::StreamCaptureMode;

constexpr auto mcSuccess = narrowcast::emulator::Success;
constexpr auto mcErrorNotReady = narrowcast::emulator::ErrorNotReady;
constexpr auto mcErrorMemoryAllocation = narrowcast::emulator::ErrorMemoryAllocation;
constexpr auto mcMemcpyHostToDevice = narrowcast::emulator::MemcpyHostToDevice;
constexpr auto mcMemcpyDeviceToHost = narrowcast::emulator::MemcpyDeviceToHost;
constexpr auto mcMemcpyDeviceToDevice = narrowcast::emulator::MemcpyDeviceToDevice;
constexpr auto mcStreamNonBlocking = narrowcast::emulator::StreamNonBlocking;
constexpr auto mcStreamCaptureStatusNone = narrowcast::emulator::StreamCaptureStatusNone;
constexpr auto mcStreamCaptureModeRelaxed = narrowcast::emulator::StreamCaptureModeRelaxed;
constexpr auto mcGetErrorString = narrowcast::emulator::GetErrorString;
constexpr auto mcGetLastError = narrowcast::emulator::GetLastError;
constexpr auto mcGetDeviceCount = narrowcast::emulator::GetDeviceCount;
constexpr auto mcGetDeviceProperties = narrowcast::emulator::GetDeviceProperties;
constexpr auto mcGetDevice = narrowcast::emulator::GetDevice;
constexpr auto mcSetDevice = narrowcast::emulator::SetDevice;
constexpr auto mcDeviceSynchronize = narrowcast::emulator::DeviceSynchronize;
constexpr auto mcMalloc = narrowcast::emulator::Malloc;
constexpr auto mcFree = narrowcast::emulator::Free;
constexpr auto mcMallocHost = narrowcast::emulator::MallocHost;
constexpr auto mcMemcpyAsync = narrowcast::emulator::MemcpyAsync;
constexpr auto mcMemsetAsync = narrowcast::emulator::MemsetAsync;
constexpr auto mcStreamCreateWithFlags = narrowcast::emulator::StreamCreateWithFlags;
constexpr auto mcStreamDestroy = narrowcast::emulator::StreamDestroy;
constexpr auto mcStreamSynchronize = narrowcast::emulator::StreamSynchronize;
constexpr auto mcStreamQuery = narrowcast::emulator::StreamQuery;
constexpr auto mcStreamWaitEvent = narrowcast::emulator::StreamWaitEvent;
constexpr auto mcStreamIsCapturing = narrowcast::emulator::StreamIsCapturing;
constexpr auto mcThreadExchangeStreamCaptureMode =
    narrowcast::emulator::ThreadExchangeStreamCaptureMode;
constexpr auto mcEventCreate = narrowcast::emulator::EventCreate;
constexpr auto mcEventDestroy = narrowcast::emulator::EventDestroy;
constexpr auto mcEventRecord = narrowcast::emulator::EventRecord;
constexpr auto mcEventQuery = narrowcast::emulator::EventQuery;
constexpr auto mcEventSynchronize = narrowcast::emulator::EventSynchronize;
constexpr auto mcEventElapsedTime = narrowcast::emulator::EventElapsedTime;

// Fails unless the emulator has MACA's 64 lanes.
inline mcError_t mcInit(unsigned /*flags*/) {
  mcDeviceProp_t device;
  const bool fits = mcGetDeviceProperties(&device, 0) == mcSuccess && device.warpSize == 64;
  return fits ? mcSuccess : narrowcast::emulator::ErrorInvalidValue;
}

inline mcError_t mcRuntimeGetVersion(int* version) {
  *version = 1;
  return mcSuccess;
}

enum mcDeviceAttribute_t { mcDeviceAttributeL2CacheSize };
inline mcError_t mcDeviceGetAttribute(int* value, mcDeviceAttribute_t /*attribute*/,
                                      int /*device*/) {
  *value = 0;
  return mcSuccess;
}
