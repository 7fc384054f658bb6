// NCCL's interface between the processes of one host, through shared memory.
#pragma once

#include "emulator/runtime.h"

#pragma GCC visibility push(default)
namespace narrowcast::emulator::collectives {

enum Result_t { Success, SystemError, InvalidArgument, RemoteError };
enum DataType_t { Float32 };
enum RedOp_t { Sum };

struct UniqueId {
  char internal[128];
};
using Comm_t = struct Member*;

const char* GetErrorString(Result_t result);
Result_t GetUniqueId(UniqueId* id);
// Waits for all ranks.
Result_t CommInitRank(Comm_t* comm, int ranks, UniqueId id, int rank);
Result_t CommDestroy(Comm_t comm);
// RemoteError once a sum has lost a rank.
Result_t CommGetAsyncError(Comm_t comm, Result_t* result);
// Sums in the order of the ranks.
Result_t AllReduce(const void* from, void* to, size_t count, DataType_t type, RedOp_t op,
                   Comm_t comm, Stream_t stream);

}  // namespace narrowcast::emulator::collectives
#pragma GCC visibility pop
