#include "workers/tune/scheduler.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "tuning/tuner.h"

namespace narrowcast::workers {
namespace {

using State = Scheduler::Worker::State;

// Under a budget, a race gets this long however small its share: a shorter one would mostly pay
// for its probes.
constexpr double kShortestRace = 1;
// The first orders wait so long for all workers: those that still load libraries would disturb the
// times, and shares of a budget depend on their number.
constexpr double kMusterSeconds = 5;
// Races in flight at the end of a budget may overrun it by so many seconds, or this part of it.
constexpr double kGraceSeconds = 2;
constexpr double kGraceShare = 0.1;
// A kernel has hung after this long, plus five runs at a fiftieth of the nominal speed.
constexpr double kLeastTimeout = 30;
constexpr double kTimeoutInRuns = 250;
// A shorter run is mostly the cost of starting it.
constexpr double kTellingRun = 2e-4;
constexpr double kProbeSecondsPerElement = 3e-8;

double run_seconds(const Task& task) { return nominal_seconds(task.operations, task.elements); }

// Building the probes, and verifying the default: no search takes less.
double least_seconds(const Task& task, double speed) {
  return kProbeSecondsPerElement * task.elements + 5 * run_seconds(task) / speed;
}

double search_cost(const Task& task) {
  return 0.01 + least_seconds(task, 1) + 60 * run_seconds(task);
}

int64_t untried_in(const tuning::Outcome& outcome) {
  return std::ranges::count(outcome.results, tuning::Status::untried, &tuning::Result::status);
}

}  // namespace

double nominal_seconds(double operations, double elements) {
  return 1e-6 + operations / 1e11 + elements / 5e9;
}

Scheduler::Scheduler(std::vector<Task> tasks, const std::vector<tuning::Record>& known,
                     size_t workers, const TimeLimits& limits)
    : tasks_(std::move(tasks)), limits_(limits), workers_(workers) {
  for (const tuning::Record& record : known) known_.emplace(record.key, record);
  // The longest first leaves short ones to fill the end. A budget goes where the run time is.
  const bool has_budget = std::isfinite(limits.budget);
  std::ranges::stable_sort(tasks_, std::greater(), [&](const Task& task) {
    return has_budget ? task.weight : search_cost(task);
  });
}

const tuning::Setup& Scheduler::join(const tuning::Setup& setup) {
  const auto [place, is_new] = pools_.try_emplace(setup);
  ++place->second.members;
  if (!is_new) return place->first;
  place->second.speed = std::max(setup.parallelism, 1);
  for (const Task& task : tasks_) {
    Job& job = jobs_.emplace_back(Job{&task, &place->first});
    bool is_complete = false;
    for (auto [entry, end] = known_.equal_range(task.calls.front().key); entry != end; ++entry) {
      const tuning::Record& record = entry->second;
      if (record.outcome.complete) {
        is_complete = is_complete || tuning::serves(record, setup);
      } else if (record.setup == setup) {
        job.earlier = record.outcome;
      }
    }
    is_complete ? settle(job, Fate::known) : enqueue(job, false);
  }
  return place->first;
}

void Scheduler::enqueue(Job& job, bool first) {
  Pool& pool = pools_.at(*job.setup);
  job.fate = job.earlier ? Fate::cut_short : Fate::waiting;
  pool.queue.insert(first ? pool.queue.begin() : pool.queue.end(), &job);
  pool.queued_weight += job.task->weight;
  pool.queued_cost += search_cost(*job.task);
}

void Scheduler::settle(Job& job, Fate fate, const std::string& reason) {
  job.fate = fate;
  job.reason = reason;
  ++settled_;
}

void Scheduler::finish(Job& job, const Report& report, double seconds) {
  if (report.kind != Report::Kind::done) {
    return settle(job, report.kind == Report::Kind::skipped ? Fate::skipped : Fate::failed,
                  report.reason);
  }
  const tuning::Record& record = report.records.at(0);
  Pool& pool = pools_.at(*job.setup);
  pool.cost_done += search_cost(*job.task);
  pool.seconds_done += seconds;
  if (const double best = record.winner().seconds.value_or(0); best > kTellingRun) {
    pool.best_speed = std::max(pool.best_speed, run_seconds(*job.task) / best);
    pool.speed = pool.best_speed;
  }
  if (record.outcome.complete) return settle(job, Fate::tuned);
  // It goes on if the others leave time, for as long as that gets it further.
  const bool has_advanced = !job.earlier || untried_in(record.outcome) < untried_in(*job.earlier);
  job.earlier = record.outcome;
  has_advanced ? enqueue(job, false) : settle(job, Fate::cut_short);
}

// Once may be chance, such as a worker that somebody killed.
void Scheduler::blame(Job& job, const Report& report) {
  if (report.culprit && !job.suspects.insert(*report.culprit).second) {
    if (report.culprit->empty() || job.barred.contains(*report.culprit)) {
      return settle(job, Fate::failed,
                    "its worker " + report.reason + ", twice, outside any kernel");
    }
    job.barred[*report.culprit] = report.reason + ", in two fresh workers";
  }
  enqueue(job, true);
}

void Scheduler::hear(size_t number, const Report& report, double now) {
  Worker& worker = workers_.at(number);
  if (worker.state == State::retired) return;
  const bool is_gone = report.kind == Report::Kind::died || report.kind == Report::Kind::retired;
  if (Job* job = std::exchange(worker.job, nullptr)) {
    worker.busy_seconds += now - worker.since;
    worker.finished += report.kind == Report::Kind::done ? 1 : 0;
    is_gone ? blame(*job, report) : finish(*job, report, now - worker.since);
  }
  if (worker.setup != nullptr) {
    Pool& pool = pools_.at(*worker.setup);
    pool.idle.erase(number);
    if (report.kind == Report::Kind::ready || report.kind == Report::Kind::retired) --pool.members;
  }
  if (report.kind == Report::Kind::ready) worker.setup = &join(report.setup);
  worker.life = report.life;
  if (!is_gone) {
    worker.state = State::idle;
    pools_.at(*worker.setup).idle.insert(number);
  } else if (report.kind == Report::Kind::retired) {
    worker.state = State::retired;
  } else if (worker.setup != nullptr) {
    worker.state = State::restarting;
  }
}

std::optional<Order> Scheduler::next_order(Pool& pool, Worker& worker, double now) {
  while (!pool.queue.empty()) {
    Job& job = *pool.queue.front();
    const Task& task = *job.task;
    const double share = task.weight / std::max(pool.queued_weight, task.weight);
    pool.queue.pop_front();
    pool.queued_weight -= task.weight;
    pool.queued_cost -= search_cost(task);
    const double left = limits_.budget - now;
    // The default is verified before the race and a challenger after it, and a race is worth that
    // only if it gets as long again. A search that overruns the budget leaves nothing.
    const double least = least_seconds(task, pool.speed);
    const double spare = left - 2 * least;
    if (spare < least) {
      settle(job, job.fate);
      continue;
    }
    worker.state = State::busy;
    worker.job = &job;
    worker.since = now;
    const double timeout =
        kLeastTimeout + kTimeoutInRuns * run_seconds(task) / std::max(job.setup->parallelism, 1);
    return Order{
        .life = worker.life,
        .calls = task.calls,
        .earlier = job.earlier,
        .barred = job.barred,
        .race_seconds = std::min(spare, std::max(kShortestRace, share * left * pool.members)),
        .kernel_timeout = limits_.timeout.value_or(timeout),
        .setup_timeout = std::max(limits_.timeout.value_or(0), 4 * timeout + 100 * least)};
  }
  return std::nullopt;
}

std::vector<std::pair<size_t, Order>> Scheduler::hand_out(double now) {
  std::vector<std::pair<size_t, Order>> orders;
  if (now < std::min(kMusterSeconds, kGraceShare * limits_.budget) &&
      std::ranges::count(workers_, State::starting, &Worker::state) > 0) {
    return orders;
  }
  for (auto& [setup, pool] : pools_) {
    while (!pool.idle.empty()) {
      auto order = next_order(pool, workers_[*pool.idle.begin()], now);
      if (!order) break;
      orders.emplace_back(pool.idle.extract(pool.idle.begin()).value(), std::move(*order));
    }
  }
  return orders;
}

bool Scheduler::is_over(double now) const {
  if (now > limits_.budget + std::max(kGraceSeconds, kGraceShare * limits_.budget)) return true;
  // One that has not spoken yet may be a new kind of device.
  return std::ranges::none_of(workers_, [&](const Worker& worker) {
    if (worker.state == State::starting || worker.state == State::busy) return true;
    return worker.state != State::retired && !pools_.at(*worker.setup).queue.empty();
  });
}

std::optional<double> Scheduler::seconds_left(double now) const {
  double most = 0;
  for (const auto& [setup, pool] : pools_) {
    if (pool.members == 0 || (pool.queue.empty() && std::ssize(pool.idle) == pool.members))
      continue;
    if (pool.cost_done == 0) {
      return std::isfinite(limits_.budget) ? std::optional(std::max(limits_.budget - now, 0.0))
                                           : std::nullopt;
    }
    const double pace = pool.seconds_done / pool.cost_done;
    double total = pace * pool.queued_cost;
    for (const Worker& worker : workers_) {
      if (worker.job == nullptr || worker.setup != &setup) continue;
      const double left =
          std::max(pace * search_cost(*worker.job->task) - (now - worker.since), 0.0);
      most = std::max(most, left);
      total += left;
    }
    most = std::max(most, total / pool.members);
  }
  return std::min(most, std::max(limits_.budget - now, 0.0));
}

}  // namespace narrowcast::workers
