// One run of `tune`, on every rank. Rank 0 hands out the work and alone touches the store.
#pragma once

#include <functional>

#include "workers/tune/placement.h"
#include "workers/tune/scheduler.h"

namespace narrowcast::workers {

// What rank 0 makes of the files.
struct Assignment {
  std::vector<Task> tasks;
  DeviceChoice devices;
};

// Gathers calls by their keys.
class TaskList {
 public:
  void add(const tuning::ExactProblem& call, int64_t calls);
  std::vector<Task> take();

 private:
  struct Bucket {
    Task task;
    std::multimap<double, tuning::ExactProblem, std::greater<>> by_weight;
  };
  std::map<tuning::Key, Bucket> buckets_;
};

struct WorkerName {
  int rank;
  std::string host;
  std::string device;
  std::string log;  // on its host; empty if there is none
};

struct Session {
  std::vector<std::string> program;  // the words that start the command line afresh
  std::string store;
  std::string logs;
  TimeLimits limits;

  // Only rank 0 calls these. Workers are in the scheduler's order.
  std::function<Assignment()> read;
  std::function<void(const Scheduler&, double now)> show_progress;
  std::function<void(const std::string&)> note;
  std::function<void(const Scheduler&, const std::vector<WorkerName>&, double now)> conclude;
};

// Rank 0 throws for the failure of any rank to start, and the others return. On SIGINT, SIGTERM
// or SIGHUP it ends the workers, and then the process by that signal.
void run_session(const Session& session);

}  // namespace narrowcast::workers
