#include "tuning/offline.h"

#include <algorithm>
#include <ctime>

#include "tuning/candidates.h"
#include "tuning/observer.h"
#include "tuning/tuner.h"

namespace narrowcast::tuning {
namespace {

Settings settings_of(std::string_view restriction) {
  constexpr std::string_view kOnly = "only=";
  Settings settings;
  settings.deterministic = restriction.starts_with("deterministic");
  if (const size_t at = restriction.find(kOnly); at != std::string_view::npos) {
    settings.kernel = restriction.substr(at + kOnly.size());
  }
  return settings;
}

// Where a candidate starts in a race that goes on, if it does. The default and the winner are
// timed afresh, since the earlier times may be another device's.
std::optional<int> place_after(const Outcome& earlier, const std::string& name) {
  const auto known = std::ranges::find(earlier.results, name, &Result::name);
  if (known == earlier.results.end() || known->status == Status::untried) return 2;
  if (known == std::ranges::find(earlier.results, Status::ok, &Result::status)) return 0;
  const Result& winner = earlier.results.at(earlier.winner);
  if (&*known == &winner) return 1;
  // A failure may have been for want of memory.
  const bool may_win =
      known->status == Status::failed || (known->seconds && known->seconds < winner.seconds);
  return may_win ? std::optional(3) : std::nullopt;
}

// Its results are in the order of the candidates, so the first that is `ok` is the default.
Outcome race_commissioned(const Tunable& op, const runtime::Call& call,
                          const std::vector<runtime::Candidate>& candidates,
                          const Commission& commission, const Outcome& earlier) {
  std::vector<runtime::Candidate> runners;
  for (int place = 0; place <= 3; ++place) {
    for (const runtime::Candidate& candidate : candidates) {
      const std::string name = name_of(candidate);
      if (!commission.barred.contains(name) && place_after(earlier, name) == place)
        runners.push_back(candidate);
    }
  }
  if (runners.empty()) throw Error("no kernel is left that neither crashes nor hangs");
  const nc_problem problem = call.problem();
  const std::unique_ptr<Trial> trial = op.make_trial(problem, call.stream());
  const Outcome raced = search(runners, problem, *trial, call.stream(), commission.effort);

  Outcome outcome = {{}, 0, raced.complete};
  for (const runtime::Candidate& candidate : candidates) {
    const std::string name = name_of(candidate);
    Result result = {candidate.provider->name, candidate.provider->version, candidate.kernel};
    for (const Outcome* source : {&earlier, &raced}) {
      const auto found = std::ranges::find(source->results, name, &Result::name);
      if (found != source->results.end() && found->status != Status::untried) result = *found;
    }
    if (const auto bar = commission.barred.find(name); bar != commission.barred.end()) {
      result = {result.provider, result.version, result.kernel, Status::failed, {}, bar->second};
    }
    if (name == raced.results.at(raced.winner).name()) outcome.winner = outcome.results.size();
    outcome.results.push_back(result);
  }
  return outcome;
}

bool takes(const runtime::Candidate& candidate, const runtime::Call& call,
           const Effort& effort) try {
  if (effort.before_step) effort.before_step(candidate);
  return runtime::Kernel::prepare(candidate, call.problem()) != nullptr;
} catch (const Error&) {
  return false;
}

}  // namespace

std::vector<Record> tune_bucket(const Tunable& op, std::span<const runtime::Call> calls,
                                const Commission& commission) {
  const Settings settings = settings_of(commission.restriction);
  std::vector<Record> records;
  for (const runtime::Call& call : calls) {
    Key key = {op.name, op.bucket(call.problem()), commission.restriction};
    for (auto candidates = allowed_candidates(call, settings); !candidates.empty();) {
      const auto known = std::ranges::find(records, key, &Record::key);
      if (known == records.end()) {
        const Outcome earlier =
            records.empty() ? commission.earlier.value_or(Outcome()) : Outcome();
        records.push_back({key, setup_of(call.stream().device()), op.shape(call.problem()),
                           std::time(nullptr),
                           race_commissioned(op, call, candidates, commission, earlier)});
        break;
      }
      const std::string winner = known->winner().name();
      const auto offered = std::ranges::find(candidates, winner, name_of);
      if (offered != candidates.end()) {
        if (takes(*offered, call, commission.effort)) break;
        candidates.erase(offered);
      }
      key.restriction = without(key.restriction, winner);
    }
  }
  return records;
}

}  // namespace narrowcast::tuning
