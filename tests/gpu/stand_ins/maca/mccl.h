// A stand-in, which sums between the processes of one host.
#pragma once

#include "emulator/collectives.h"

using mcclResult_t = narrowcast::emulator::collectives::Result_t;
using mcclComm_t = narrowcast::emulator::collectives::Comm_t;
using mcclUniqueId = narrowcast::emulator::collectives::UniqueId;
constexpr auto mcclSuccess = narrowcast::emulator::collectives::Success;
constexpr auto mcclFloat32 = narrowcast::emulator::collectives::Float32;
constexpr auto mcclSum = narrowcast::emulator::collectives::Sum;
constexpr auto mcclGetErrorString = narrowcast::emulator::collectives::GetErrorString;
constexpr auto mcclGetUniqueId = narrowcast::emulator::collectives::GetUniqueId;
constexpr auto mcclCommInitRank = narrowcast::emulator::collectives::CommInitRank;
constexpr auto mcclCommDestroy = narrowcast::emulator::collectives::CommDestroy;
constexpr auto mcclCommGetAsyncError = narrowcast::emulator::collectives::CommGetAsyncError;
constexpr auto mcclAllReduce = narrowcast::emulator::collectives::AllReduce;
