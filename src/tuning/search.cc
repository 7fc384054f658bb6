#include "tuning/search.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "runtime/event.h"

namespace narrowcast::tuning {
namespace {

// After each round, those whose best time is this many times the leader's usual one drop out.
constexpr auto kDropFactors = std::to_array({1.5, 1.2, 1.1, 1.05, 1.05});
// Short runs are repeated until a sample dwarfs the cost of reading the clock.
constexpr double kShortestSample = 50e-6;
constexpr double kMostRepeats = 64;
// A first run counts as a sample if it is so long that starting cold hardly shows.
constexpr double kLongestWarmUp = 20e-3;
// So it does from this long a leader on, once its provider has had runs in which to compile code.
constexpr double kLongestWarmUpOfLater = 1.5e-3;
constexpr int kColdKernelsOfProvider = 2;
// Each round, only the fastest third go on, but never fewer than these.
constexpr size_t kFewestFinalists = 3;
constexpr double kLeastGain = 0.02;
// Fewer samples than this say little about the noise.
constexpr size_t kSamplesForNoise = 3;
constexpr double kAssumedNoise = 0.04;

struct Runner {
  runtime::Candidate candidate;
  Result result;
  std::shared_ptr<const runtime::Kernel> kernel = nullptr;
  std::vector<double> samples = {};  // sorted
  int repeats = 1;
  bool dropped = false;

  bool is_timed() const { return kernel != nullptr && !samples.empty(); }
  bool is_racing() const { return !dropped && (kernel || result.status == Status::untried); }
  // Disturbances only ever add time, so of two middle samples the lower is the better guess.
  double usual() const { return samples[(samples.size() - 1) / 2]; }
  double noise() const {
    return samples.size() < kSamplesForNoise ? kAssumedNoise * usual() : usual() - samples.front();
  }
  bool beats(const Runner& other) const {
    return other.usual() - usual() > std::max(kLeastGain * other.usual(), noise() + other.noise());
  }
};

class Race {
 public:
  Race(std::span<const runtime::Candidate> candidates, const nc_problem& problem, Trial& trial,
       const Stream& stream, const Effort& effort)
      : problem_(problem), trial_(trial), stream_(stream), effort_(effort) {
    for (const runtime::Candidate& c : candidates) {
      runners_.push_back({c, {c.provider->name, c.provider->version, c.kernel}});
    }
  }

  Outcome run() {
    Runner& fallback = find_default();
    default_ = &fallback;
    const runtime::Event start(stream_);
    const double budget =
        std::min(effort_.most_seconds, std::max(effort_.seconds, effort_.runs * fallback.usual()));
    const auto has_time = [&] {
      return effort_.exhaustive || runtime::Event(stream_).seconds_since(start) < budget;
    };

    const std::vector<Runner*> order = providers_in_turns();
    for (size_t round = 0; round < kDropFactors.size() && !cut_short_ && is_open(); ++round) {
      for (Runner* next : order) {
        Runner& runner = *next;
        if (!runner.is_racing() || runner.samples.size() > round) continue;
        cut_short_ = !has_time();
        if (cut_short_) break;
        attempt(runner, [&] { take_turn(runner, effort_.exhaustive); });
      }
      verify_challengers(has_time);
      if (!effort_.exhaustive) drop_losers(kDropFactors.at(round));
    }
    const Runner& best = leader();
    const bool keeps_default = fallback.is_timed() && !fallback.dropped && !best.beats(fallback);
    return outcome(keeps_default ? fallback : best, !cut_short_ && !lacked_memory_);
  }

 private:
  // So that a short race still meets every provider's best guess.
  std::vector<Runner*> providers_in_turns() {
    std::map<const nc_provider*, int> listed;
    std::multimap<int, Runner*> by_place;
    for (Runner& runner : runners_) by_place.emplace(listed[runner.candidate.provider]++, &runner);
    std::vector<Runner*> order;
    order.reserve(by_place.size());
    for (const auto& [place, runner] : by_place) order.push_back(runner);
    return order;
  }

  static void reject(Runner& runner, Status status, std::string reason) {
    runner.result.status = status;
    runner.result.reason = std::move(reason);
    runner.kernel = nullptr;
  }

  template <class Step>
  void attempt(Runner& runner, Step step) {
    if (effort_.before_step) effort_.before_step(runner.candidate);
    try {
      step();
    } catch (const OutOfMemory& error) {
      lacked_memory_ = true;
      reject(runner, Status::failed, error.what());
    } catch (const Error& error) {
      reject(runner, Status::failed, error.what());
    }
  }

  void verify(Runner& runner) {
    if (auto fault = trial_.find_fault(*runner.kernel)) {
      reject(runner, Status::wrong, std::move(*fault));
    } else {
      runner.result.status = Status::ok;
    }
  }

  double measure(const Runner& runner) {
    const runtime::Event start(stream_);
    for (int i = 0; i < runner.repeats; ++i) trial_.run(*runner.kernel);
    return runtime::Event(stream_).seconds_since(start) / runner.repeats;
  }

  bool needs_warm_up(const Runner& runner, double first) const {
    if (first >= kLongestWarmUp) return false;
    int of_its_provider = 0;
    for (const Runner& other : runners_) {
      if (!other.is_timed()) continue;
      if (other.usual() < kLongestWarmUpOfLater) return true;
      of_its_provider += other.candidate.provider == runner.candidate.provider ? 1 : 0;
    }
    return effort_.exhaustive || of_its_provider < kColdKernelsOfProvider;
  }

  void take_turn(Runner& runner, bool verify_first) {
    double first = std::numeric_limits<double>::infinity();
    if (runner.result.status == Status::untried) {
      std::string reason;
      runner.kernel = runtime::Kernel::prepare(runner.candidate, problem_, &reason);
      if (!runner.kernel) return reject(runner, Status::unsupported, reason);
      runner.result.status = Status::unverified;
      if (verify_first) verify(runner);
      if (!runner.kernel) return;

      first = measure(runner);
      if (!needs_warm_up(runner, first)) return runner.samples.push_back(first);
      runner.repeats = static_cast<int>(
          std::clamp(std::ceil(kShortestSample / std::max(first, 1e-9)), 1.0, kMostRepeats));
    }
    // One interrupted run must not put a good kernel out of the race.
    const double seconds = std::min(first, measure(runner));
    runner.samples.insert(std::ranges::upper_bound(runner.samples, seconds), seconds);
  }

  Runner& find_default() {
    for (Runner& runner : runners_) {
      attempt(runner, [&] { take_turn(runner, true); });
      if (runner.is_timed()) return runner;
    }
    give_up();
  }

  // The fastest verified runner.
  const Runner& leader() const {
    const Runner* best = nullptr;
    for (const Runner& runner : runners_) {
      if (runner.is_timed() && runner.result.status == Status::ok &&
          (best == nullptr || runner.usual() < best->usual())) {
        best = &runner;
      }
    }
    if (best == nullptr) give_up();
    return *best;
  }

  // Verifying costs several runs, so it is kept for those who would take the lead. Of these the
  // fastest goes first, which spares the others if it is right.
  template <class HasTime>
  void verify_challengers(const HasTime& has_time) {
    for (bool is_first = true;; is_first = false) {
      Runner* challenger = nullptr;
      bool has_leader = false;
      for (Runner& runner : runners_) {
        if (!runner.is_timed()) continue;
        if (runner.result.status == Status::ok) {
          has_leader = true;
        } else if (challenger == nullptr || runner.usual() < challenger->usual()) {
          challenger = &runner;
        }
      }
      if (challenger == nullptr) return;
      if (has_leader && !challenger->beats(leader())) return;
      if (has_leader && !is_first && !has_time()) {
        cut_short_ = true;
        return;
      }
      attempt(*challenger, [&] { verify(*challenger); });
    }
  }

  void drop_losers(double factor) {
    const Runner& best = leader();
    std::vector<double> times;
    for (const Runner& runner : runners_) {
      if (runner.is_timed() && !runner.dropped) times.push_back(runner.samples.front());
    }
    std::ranges::sort(times);
    const size_t finalists = std::max(kFewestFinalists, times.size() / 3);
    const double last = finalists < times.size() ? times[finalists - 1] : factor * best.usual();
    for (Runner& runner : runners_) {
      if (!runner.is_timed()) continue;
      // The default stays for as long as it is close, since a gain is measured against it.
      const bool is_spared = &runner == &best || &runner == default_;
      const double time = runner.samples.front();
      runner.dropped = time > factor * best.usual() || (time > last && !is_spared);
    }
  }

  bool is_open() const {
    return effort_.exhaustive || std::ranges::count_if(runners_, &Runner::is_racing) > 1;
  }

  Outcome outcome(const Runner& winner, bool complete) const {
    Outcome outcome{{}, static_cast<size_t>(&winner - runners_.data()), complete};
    for (const Runner& runner : runners_) {
      outcome.results.push_back(runner.result);
      if (runner.is_timed()) outcome.results.back().seconds = runner.usual();
    }
    return outcome;
  }

  [[noreturn]] void give_up() const {
    constexpr size_t kMostShown = 3;
    std::string message = fmt::format("none of {} kernels passed verification", runners_.size());
    for (const Runner& runner : std::span(runners_).first(std::min(runners_.size(), kMostShown))) {
      const Result& result = runner.result;
      message +=
          fmt::format("; {} ({}): {}", result.name(), to_string(result.status), result.reason);
    }
    if (lacked_memory_) throw OutOfMemory(message);
    throw Error(message);
  }

  const nc_problem& problem_;
  Trial& trial_;
  const Stream& stream_;
  const Effort& effort_;
  std::vector<Runner> runners_;
  const Runner* default_ = nullptr;
  bool cut_short_ = false;
  bool lacked_memory_ = false;
};

}  // namespace

Outcome search(std::span<const runtime::Candidate> candidates, const nc_problem& problem,
               Trial& trial, const Stream& stream, const Effort& effort) {
  return Race(candidates, problem, trial, stream, effort).run();
}

}  // namespace narrowcast::tuning
