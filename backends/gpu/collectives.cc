// Sums over the ranks, through NCCL, RCCL or MCCL: one interface under three names.
#include <chrono>
#include <memory>
#include <thread>

#include "gpu/runtime.h"

namespace narrowcast::gpu {

#ifdef NC_COLLECTIVES
namespace {

struct Ranks {
  NC_COLLECTIVES(Comm_t) handle = nullptr;
  bool is_busy = false;  // or has failed
};

void check_ranks(NC_COLLECTIVES(Result_t) result, const char* what) {
  if (result == NC_COLLECTIVES(Success)) return;
  throw Failure(NC_FAILED, std::string(what) + ": " + NC_COLLECTIVES(GetErrorString)(result));
}

nc_status join_ranks(int32_t device, const nc_group* group, nc_communicator* communicator,
                     nc_error* error) {
  return on_device(device, error, [&] {
    // A failure of rank 0 travels too, or the others would wait for it.
    struct {
      NC_COLLECTIVES(UniqueId) id;
      NC_COLLECTIVES(Result_t) result;
    } meeting = {{}, NC_COLLECTIVES(Success)};
    if (group->rank == 0) meeting.result = NC_COLLECTIVES(GetUniqueId)(&meeting.id);
    nc_error reason{};
    const nc_status status = group->broadcast(group->self, &meeting, sizeof meeting, &reason);
    if (status != NC_OK) throw Failure(status, reason.message);
    check_ranks(meeting.result, "naming the group");

    auto ranks = std::make_unique<Ranks>();
    check_ranks(NC_COLLECTIVES(CommInitRank)(&ranks->handle, group->ranks, meeting.id, group->rank),
                "meeting the other ranks");
    *communicator = ranks.release();
  });
}

nc_status leave_ranks(int32_t device, nc_communicator communicator, nc_error* error) {
  const std::unique_ptr<Ranks> ranks(static_cast<Ranks*>(communicator));
  return on_device(device, error, [&] {
    check_ranks(ranks->is_busy ? vendor::abandon(ranks->handle)
                               : NC_COLLECTIVES(CommDestroy)(ranks->handle),
                "leaving the group");
  });
}

nc_status start_sum(int32_t device, nc_communicator communicator, nc_stream stream, float* values,
                    size_t count, nc_error* error) {
  // MCCL slows sharply on larger messages, and the others lose nothing at this size.
  constexpr size_t kMostFloats = (size_t{128} << 20) / sizeof(float);
  return on_device(device, error, [&] {
    Ranks& ranks = *static_cast<Ranks*>(communicator);
    ranks.is_busy = true;
    for (size_t first = 0; first < count; first += kMostFloats) {
      check_ranks(NC_COLLECTIVES(AllReduce)(values + first, values + first,
                                            std::min(count - first, kMostFloats),
                                            NC_COLLECTIVES(Float32), NC_COLLECTIVES(Sum),
                                            ranks.handle, static_cast<VendorStream>(stream)),
                  "starting a sum");
    }
  });
}

// Polls, since a stream whose sum has lost a rank never finishes.
nc_status finish_sums(int32_t device, nc_communicator communicator, nc_stream stream,
                      nc_error* error) {
  constexpr std::chrono::minutes kPatience(10);
  return on_device(device, error, [&] {
    Ranks& ranks = *static_cast<Ranks*>(communicator);
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    for (;; std::this_thread::yield()) {
      const bool is_done =
          is_ready(NC_API(StreamQuery)(static_cast<VendorStream>(stream)), "waiting for a sum");
      auto state = NC_COLLECTIVES(Success);
      check_ranks(NC_COLLECTIVES(CommGetAsyncError)(ranks.handle, &state), "waiting for a sum");
      check_ranks(state, "a sum failed");
      if (is_done) break;
      if (std::chrono::steady_clock::now() > deadline) {
        throw Failure(NC_FAILED, "the other ranks did not join a sum within 10 minutes");
      }
    }
    ranks.is_busy = false;
  });
}

}  // namespace

void add_collectives(nc_device_table& table) {
  table.communicator_create = join_ranks;
  table.communicator_destroy = leave_ranks;
  table.all_reduce = start_sum;
  table.communicator_synchronize = finish_sums;
}
#else
void add_collectives(nc_device_table& /*table*/) {}
#endif

}  // namespace narrowcast::gpu
