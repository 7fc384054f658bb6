#include "cli/record_output.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

namespace narrowcast::cli {

Json json_of(const tuning::Record& record) {
  Json candidates = Json::array();
  for (const tuning::Result& result : record.outcome.results) {
    candidates.push_back({{"provider", result.provider},
                          {"version", result.version},
                          {"kernel", result.kernel},
                          {"seconds", result.seconds ? Json(*result.seconds) : Json()},
                          {"status", to_string(result.status)},
                          {"reason", result.reason.empty() ? Json() : Json(result.reason)}});
  }
  return {{"op", record.key.op},
          {"shape", record.shape},
          {"problem", record.key.problem},
          {"restriction", record.key.restriction},
          {"device", record.setup.device},
          {"parallelism", record.setup.parallelism},
          {"providers", record.setup.providers},
          {"tuned_at", record.tuned_at},
          {"complete", record.outcome.complete},
          {"winner", record.winner().name()},
          {"seconds", candidates.at(record.outcome.winner).at("seconds")},
          {"candidates", candidates}};
}

std::string time_text(const std::optional<double>& seconds) {
  if (!seconds) return "-";
  if (*seconds < 1e-3) return fmt::format("{:.1f} us", *seconds * 1e6);
  return *seconds < 1 ? fmt::format("{:.2f} ms", *seconds * 1e3)
                      : fmt::format("{:.2f} s", *seconds);
}

}  // namespace narrowcast::cli
