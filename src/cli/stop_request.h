#pragma once

#include <array>
#include <csignal>

namespace narrowcast::cli {

// While it lives, Ctrl-C, SIGTERM and SIGUSR1 only ask the program to stop. Another one, a second
// or more after the first, ends the process as usual. A closed pipe only fails the write.
class StopRequest {
 public:
  StopRequest();
  ~StopRequest();
  StopRequest(const StopRequest&) = delete;
  StopRequest& operator=(const StopRequest&) = delete;

  static bool has_come();

 private:
  std::array<struct sigaction, 3> earlier_{};
  struct sigaction earlier_for_pipes_ {};
};

}  // namespace narrowcast::cli
