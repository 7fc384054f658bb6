#include "tuning/candidates.h"

#include <fmt/ranges.h>

#include "formats/names.h"
#include "runtime/check.h"
#include "runtime/plugins.h"
#include "tuning/observer.h"
#include "tuning/settings.h"

namespace narrowcast::tuning {
namespace {

using runtime::Candidate;

std::vector<Candidate> all_candidates(const runtime::Call& call) {
  const nc_problem problem = call.problem();
  std::vector<Candidate> all;
  for (const nc_provider* provider : runtime::providers_of(call.stream().device())) {
    try {
      const auto offered = runtime::list_candidates(*provider, problem);
      all.insert(all.end(), offered.begin(), offered.end());
    } catch (const OutOfMemory&) {
      throw;
    } catch (const Error& error) {
      warn_once(fmt::format("provider {}", provider->name),
                fmt::format("a provider could not list its kernels: {}", error.what()));
    }
  }
  const Device device = call.stream().device();
  if (!all.empty() || device == Device()) return all;
  return runtime::list_candidates(runtime::state_of(device).fallback, problem);
}

bool answers_to(const Candidate& candidate, std::string_view name) {
  return name == candidate.provider->name || name == candidate.kernel || name == name_of(candidate);
}

void keep_forced(std::vector<Candidate>& candidates, const std::string& forced, const char* op) {
  std::vector<std::string> names;
  names.reserve(candidates.size());
  for (const Candidate& candidate : candidates) names.push_back(name_of(candidate));
  std::erase_if(candidates, [&](const Candidate& c) { return !answers_to(c, forced); });
  if (candidates.empty()) {
    runtime::refuse(
        "NARROWCAST_KERNEL is {}; for this {} it must name a provider or a kernel of {}",
        formats::quote(forced), op, fmt::join(names, ", "));
  }
}

}  // namespace

std::vector<Candidate> allowed_candidates(const runtime::Call& call, const Settings& settings) {
  std::vector<Candidate> candidates = all_candidates(call);
  if (candidates.empty()) {
    throw Error(fmt::format("{}: no provider on {} offers a kernel for this problem", call.name(),
                            call.stream().device().name()));
  }
  if (!settings.kernel.empty()) keep_forced(candidates, settings.kernel, call.name());
  if (settings.deterministic) {
    std::erase_if(candidates, [](const Candidate& c) { return !(c.flags & NC_CANONICAL_ORDER); });
    if (candidates.empty()) {
      runtime::refuse(
          "NARROWCAST_DETERMINISTIC needs a kernel that sums in the canonical order, and {} has "
          "none for this {}",
          settings.kernel.empty() ? call.stream().device().name() : formats::quote(settings.kernel),
          call.name());
    }
  }
  return candidates;
}

std::string restriction_of(const Settings& settings) {
  std::vector<std::string> parts;
  if (settings.deterministic) parts.emplace_back("deterministic");
  if (!settings.kernel.empty()) parts.push_back("only=" + settings.kernel);
  return fmt::format("{}", fmt::join(parts, " "));
}

std::string without(const std::string& restriction, const std::string& winner) {
  return fmt::format("{}{}without={}", restriction, restriction.empty() ? "" : " ", winner);
}

}  // namespace narrowcast::tuning
