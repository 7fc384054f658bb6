// Which worker tunes what, and when. It does no input or output, and is told the time.
#pragma once

#include <deque>
#include <limits>
#include <set>

#include "workers/tune/messages.h"

namespace narrowcast::workers {

// The calls that share a key, and so a winner.
struct Task {
  std::vector<tuning::ExactProblem> calls;  // the race runs on the first
  double operations = 0;                    // of that one
  double elements = 0;
  double weight = 0;  // the run time of all calls, by `nominal_seconds`
};

// One run on one core, roughly. Only the order of the work and the limits depend on it.
double nominal_seconds(double operations, double elements);

struct TimeLimits {
  double budget = std::numeric_limits<double>::infinity();
  std::optional<double> timeout = {};  // for a kernel; by default it grows with the problem
};

class Scheduler {
 public:
  enum class Fate : uint8_t { waiting, known, tuned, cut_short, skipped, failed };

  // A task for one kind of device.
  struct Job {
    const Task* task;
    const tuning::Setup* setup;
    Fate fate = Fate::waiting;
    std::string reason = {};
    std::optional<tuning::Outcome> earlier = {};
    std::set<std::string> suspects = {};
    std::map<std::string, std::string> barred = {};
  };

  struct Worker {
    enum class State : uint8_t { starting, idle, busy, restarting, retired };
    State state = State::starting;
    int life = 0;
    const tuning::Setup* setup = nullptr;
    Job* job = nullptr;
    double since = 0;
    double busy_seconds = 0;
    int64_t finished = 0;
  };

  // Time starts at 0. `known` is what the store holds.
  Scheduler(std::vector<Task> tasks, const std::vector<tuning::Record>& known, size_t workers,
            const TimeLimits& limits);

  void hear(size_t number, const Report& report, double now);
  // For each idle worker that there is work for.
  std::vector<std::pair<size_t, Order>> hand_out(double now);
  bool is_over(double now) const;

  int64_t jobs_settled() const { return settled_; }
  // None until a job has been timed.
  std::optional<double> seconds_left(double now) const;
  const std::deque<Job>& jobs() const { return jobs_; }
  const std::vector<Worker>& workers() const { return workers_; }

 private:
  // The workers with one setup, and their jobs.
  struct Pool {
    std::deque<Job*> queue;
    std::set<size_t> idle;
    int members = 0;
    double queued_weight = 0;
    double queued_cost = 0;
    double cost_done = 0;
    double seconds_done = 0;
    double speed = 1;  // in nominal cores: the parallelism, until there is a measurement
    double best_speed = 0;
  };

  const tuning::Setup& join(const tuning::Setup& setup);
  void enqueue(Job& job, bool first);
  void settle(Job& job, Fate fate, const std::string& reason = "");
  void finish(Job& job, const Report& report, double seconds);
  void blame(Job& job, const Report& report);
  std::optional<Order> next_order(Pool& pool, Worker& worker, double now);

  std::vector<Task> tasks_;
  std::multimap<tuning::Key, tuning::Record> known_;
  TimeLimits limits_;
  std::vector<Worker> workers_;
  std::map<tuning::Setup, Pool> pools_;
  std::deque<Job> jobs_;
  int64_t settled_ = 0;
};

}  // namespace narrowcast::workers
