#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/record_output.h"
#include "tuning/settings.h"
#include "tuning/store.h"

namespace narrowcast::cli {
namespace {

std::vector<std::string> row_of(const tuning::Record& record) {
  const auto& results = record.outcome.results;
  const auto timed =
      std::ranges::count_if(results, [](const auto& r) { return r.seconds.has_value(); });
  const std::string& restriction = record.key.restriction;
  return {
      record.key.op + " " + record.shape, record.winner().name(),
      time_text(record.winner().seconds),
      fmt::format("{}/{}{}", timed, results.size(), record.outcome.complete ? "" : " cut short"),
      record.key.problem + (restriction.empty() ? "" : " (" + restriction + ")")};
}

void print_tables(const std::string& path, const std::vector<tuning::Record>& records) {
  print_text(fmt::format("{}: {} tuned problem{}\n", path, records.size(),
                         records.size() == 1 ? "" : "s"));
  std::map<tuning::Setup, Table> tables;
  for (const tuning::Record& record : records) {
    Table& table = tables[record.setup];
    if (table.empty()) table.push_back({"tuned on", "winner", "time", "timed", "serves"});
    table.push_back(row_of(record));
  }
  for (const auto& [setup, table] : tables) {
    print_text(fmt::format("\n{}, parallelism {}, {}\n", setup.device, setup.parallelism,
                           fmt::join(setup.providers, ", ")));
    print_table(table);
  }
}

void list(bool as_json) {
  const std::string path = tuning::store_path(settings());
  const std::vector<tuning::Record> records = tuning::all_records(path);
  if (!as_json) return print_tables(path, records);
  Json entries = Json::array();
  for (const tuning::Record& record : records) entries.push_back(json_of(record));
  print_json(entries);
}

}  // namespace

void add_store(CLI::App& app) {
  const std::string example = "Example:\n  NARROWCAST_STORE=team.sqlite narrowcast store list";
  CLI::App* store = app.add_subcommand("store", "Show the stored tuning results");
  CLI::App* command = store->add_subcommand("list", "List each tuned problem and its winner");
  store->require_subcommand(1)->footer(example);
  command->footer(example);
  const auto json = std::make_shared<bool>(false);
  command->add_flag("--json", *json, "Print JSON, with every candidate's time or rejection");
  command->callback([json] { list(*json); });
}

}  // namespace narrowcast::cli
