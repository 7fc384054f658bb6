#include "emulator/collectives.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <memory>
#include <random>
#include <thread>

namespace narrowcast::emulator::collectives {
namespace {

constexpr size_t kSlotFloats = 1 << 16;

struct Slot {
  std::atomic<uint64_t> meetings;  // that its rank has come to
  float values[kSlotFloats];
};

// One rank's view of the shared file, which has a slot for each. A rank locks the byte of its
// number. The system drops that lock when it dies, and so the others learn of it.
class Board {
 public:
  Board(int ranks, int rank) : ranks_(ranks), rank_(rank) {}
  ~Board() {
    if (slots_ != nullptr) munmap(slots_, ranks_ * sizeof(Slot));
    if (file_ >= 0) close(file_);
  }
  Board(const Board&) = delete;
  Board& operator=(const Board&) = delete;

  Result_t join(const char* name) {
    const size_t bytes = ranks_ * sizeof(Slot);
    file_ = shm_open(name, O_RDWR | O_CREAT, 0600);
    flock lock = lock_of(rank_);
    const bool is_open = file_ >= 0 && ftruncate(file_, static_cast<off_t>(bytes)) == 0 &&
                         fcntl(file_, F_OFD_SETLK, &lock) == 0;
    void* memory =
        is_open ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0) : MAP_FAILED;
    if (memory != MAP_FAILED) {
      slots_ = static_cast<Slot*>(memory);
      meet();
    }
    shm_unlink(name);
    return slots_ == nullptr ? SystemError : state.load();
  }

  void sum(const float* from, float* to, size_t count) {
    for (size_t first = 0; first < count && state == Success; first += kSlotFloats) {
      const size_t length = std::min(count - first, kSlotFloats);
      std::copy_n(from + first, length, slots_[rank_].values);
      meet();
      std::copy_n(slots_[0].values, length, to + first);
      for (int rank = 1; rank < ranks_; ++rank) {
        for (size_t i = 0; i < length; ++i) to[first + i] += slots_[rank].values[i];
      }
      meet();
    }
  }

  std::atomic<Result_t> state = Success;

 private:
  static flock lock_of(int rank) {
    flock lock{};
    lock.l_type = F_WRLCK;
    lock.l_start = rank;
    lock.l_len = 1;
    return lock;
  }

  bool has_left(int rank) const {
    flock lock = lock_of(rank);
    return slots_[rank].meetings > 0 && fcntl(file_, F_OFD_GETLK, &lock) == 0 &&
           lock.l_type == F_UNLCK;
  }

  void meet() {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(10);
    const uint64_t meeting = ++slots_[rank_].meetings;
    for (int rank = 0; rank < ranks_; ++rank) {
      while (state == Success && slots_[rank].meetings < meeting) {
        const bool is_lost = has_left(rank) || std::chrono::steady_clock::now() > deadline;
        // It may have come, and left in good order, since the last look.
        if (is_lost && slots_[rank].meetings < meeting) state = RemoteError;
        std::this_thread::sleep_for(std::chrono::microseconds(50));
      }
    }
  }

  int ranks_;
  int rank_;
  int file_ = -1;
  Slot* slots_ = nullptr;
};

}  // namespace

struct Member {
  std::shared_ptr<Board> board;
};

const char* GetErrorString(Result_t result) {
  constexpr const char* kTexts[] = {"no error", "shared memory is not to be had",
                                    "invalid argument", "another rank has left"};
  return kTexts[result];
}

Result_t GetUniqueId(UniqueId* id) {
  std::snprintf(id->internal, sizeof id->internal, "/narrowcast-%d-%x", getpid(),
                std::random_device()());
  return Success;
}

Result_t CommInitRank(Comm_t* comm, int ranks, UniqueId id, int rank) {
  if (rank < 0 || rank >= ranks) return InvalidArgument;
  const auto board = std::make_shared<Board>(ranks, rank);
  const Result_t result = board->join(id.internal);
  if (result == Success) *comm = new Member{board};
  return result;
}

Result_t CommDestroy(Comm_t comm) {
  comm->board->state = RemoteError;  // sums that still wait in a stream then do nothing
  delete comm;
  return Success;
}

Result_t CommGetAsyncError(Comm_t comm, Result_t* result) {
  *result = comm->board->state;
  return Success;
}

Result_t AllReduce(const void* from, void* to, size_t count, DataType_t /*type*/, RedOp_t /*op*/,
                   Comm_t comm, Stream_t stream) {
  const Error_t error = Enqueue(stream, [=, board = comm->board] {
    board->sum(static_cast<const float*>(from), static_cast<float*>(to), count);
  });
  return error == emulator::Success ? Success : InvalidArgument;
}

}  // namespace narrowcast::emulator::collectives
