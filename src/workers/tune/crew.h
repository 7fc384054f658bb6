// The worker processes of one rank: started, watched, and started again when they die or hang.
#pragma once

#include "workers/tune/messages.h"
#include "workers/tune/placement.h"

namespace narrowcast::workers {

// Seconds for timeouts. It stands still while the job is suspended, so that waking up is no hang.
class AwakeClock {
 public:
  double now();

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
  double seconds_ = 0;
};

class Crew {
 public:
  // `program` is the words that start the command line afresh. Logs go to the folder `logs`.
  Crew(const std::vector<std::string>& program, const std::vector<Post>& posts,
       const std::string& logs, const std::string& host);
  // No process outlives it.
  ~Crew();
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;

  std::vector<std::string> log_files() const;
  void give(const Order& order);
  // Returns early with any news, or on a signal.
  std::vector<Report> wait(Seconds most);

 private:
  class Process;
  std::vector<std::unique_ptr<Process>> processes_;
  AwakeClock clock_;
};

}  // namespace narrowcast::workers
