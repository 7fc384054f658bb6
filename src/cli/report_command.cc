// `report`: what tuning gained, as one page that needs no script and no other file.
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>

#include "cli/record_output.h"
#include "cli/worker_commands.h"
#include "runtime/check.h"
#include "tuning/settings.h"
#include "tuning/store.h"

namespace narrowcast::cli {
namespace {

constexpr std::string_view kPageHead = R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>narrowcast tuning report</title>
<style>
:root { color-scheme: light dark; --soft: #5f6672; --rule: #dde1e6; --tile: #f3f5f7;
        --default: #b4bac3; --tuned: #0072b2; --bad: #b3400b }
@media (prefers-color-scheme: dark) {
  :root { --soft: #a0a7b2; --rule: #363b43; --tile: #22262c; --default: #646b76;
          --tuned: #56b4e9; --bad: #f0935c } }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 75rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.6rem; margin: 0 } h2 { font-size: 1.2rem; margin: 2.5rem 0 0 }
h3 { font-size: 1rem; margin: 1.8rem 0 .3rem } p { margin: .2rem 0; overflow-wrap: anywhere }
p, small, th, summary { color: var(--soft) } small { display: block; font-size: .78rem }
.tiles { display: flex; flex-wrap: wrap; gap: .8rem; margin-top: 1rem }
.tiles div { flex: 1 1 11rem; background: var(--tile); border-radius: 6px; padding: .7rem 1rem }
.tiles b { display: block; font-size: 1.6rem }
.wide { overflow-x: auto } table { border-collapse: collapse; width: 100% }
th { font-size: .8rem; text-align: left } th, td { padding: .35rem .6rem; border-bottom: 1px solid var(--rule) }
td { overflow-wrap: anywhere; min-width: 4rem } td:first-child { min-width: 11rem }
.n { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
.bars { width: 22%; min-width: 8rem } i { display: block; height: .55rem; margin: 2px 0; border-radius: 2px }
i.default { background: var(--default) } i.tuned { background: var(--tuned) }
h3 i { display: inline-block; width: 1.2rem; margin: 0 .3rem 0 1rem } h3 span { font-weight: 400; font-size: .85rem }
.kernel { min-width: 14rem } em { color: var(--bad); font-style: normal } details { margin-top: .8rem }
</style></head><body>
<h1>Tuning report</h1>
)";

// One problem. Both of its times come from one race on one device.
struct Gain {
  const tuning::Record* record;
  const tuning::Result* fallback;  // the default: what would run without tuning
  double calls;

  double before() const { return fallback->seconds.value_or(after()); }
  double after() const { return record->winner().seconds.value_or(0); }
  double factor() const { return after() > 0 ? before() / after() : 1; }
};

struct Score {
  int64_t problems = 0;
  double seconds = 0;
  std::string example = {};
};

// All problems of one setup.
struct Section {
  std::vector<Gain> gains;
  double before = 0;
  double after = 0;
  std::map<std::string, Score> providers;
  std::map<std::pair<tuning::Status, std::string>, Score> rejections;

  double factor() const { return after > 0 ? before / after : 1; }

  void add(const tuning::Record& record, double calls) {
    const auto& results = record.outcome.results;
    const auto first_ok = std::ranges::find(results, tuning::Status::ok, &tuning::Result::status);
    const Gain& gain = gains.emplace_back(
        Gain{&record, first_ok != results.end() ? &*first_ok : &record.winner(), calls});
    before += calls * gain.before();
    after += calls * gain.after();
    Score& wins = providers[record.winner().provider];
    ++wins.problems;
    wins.seconds += calls * gain.after();
    for (const tuning::Result& result : results) {
      if (result.seconds || result.status == tuning::Status::untried) continue;
      Score& rejection = rejections[{result.status, result.name()}];
      if (rejection.problems++ == 0)
        rejection.example = fmt::format("{}: {}", record.shape, result.reason);
    }
  }
};

using Sections = std::map<tuning::Setup, Section>;

Sections sections_of(const tuning::Contents& contents) {
  std::map<tuning::Key, double> calls;
  for (const tuning::Tally& tally : contents.tallies) calls[tally.problem.key] += tally.calls;
  Sections sections;
  for (const tuning::Record& record : contents.records)
    sections[record.setup].add(record, std::max(calls[record.key], 1.0));
  for (auto& [setup, section] : sections) {
    std::ranges::stable_sort(section.gains, std::greater(),
                             [](const Gain& g) { return g.calls * g.before(); });
  }
  return sections;
}

// Formats markup. Every string that goes in is escaped.
class Page {
 public:
  template <class... Args>
  void add(fmt::string_view markup, const Args&... args) {
    text += fmt::format(fmt::runtime(markup), safe(args)...);
  }
  void begin_table(std::string_view headings) {
    text += fmt::format("<div class=wide><table><tr>{}</tr>\n", headings);
  }
  void end_table() { text += "</table></div>\n"; }

  std::string text{kPageHead};

 private:
  static std::string safe(std::string_view words) { return markup_text(words); }
  static double safe(double number) { return number; }
};

double percent(double part, double whole) { return whole > 0 ? 100 * part / whole : 0; }

void add_gains(Page& page, const Section& section) {
  page.add(
      "<h3>Default against tuned <span><i class=default></i>default<i "
      "class=tuned></i>tuned</span></h3>\n");
  page.begin_table(
      "<th>Problem<th class=n>Calls<th class=n>Share of time<th>Time of a call<th "
      "class=n>Default<th class=n>Tuned<th class=n>Gain<th>Winner");
  for (const Gain& gain : section.gains) {
    const tuning::Record& record = *gain.record;
    const double longer = std::max(gain.before(), gain.after());
    page.add("<tr><td>{} {}<small>{} {}</small><td class=n>{:.0f}<td class=n>{:.1f}%",
             record.key.op, record.shape, record.key.problem, record.key.restriction, gain.calls,
             percent(gain.calls * gain.before(), section.before));
    page.add(
        "<td class=bars><i class=default style=\"width:{:.1f}%\"></i><i class=tuned "
        "style=\"width:{:.1f}%\"></i>",
        percent(gain.before(), longer), percent(gain.after(), longer));
    const char* remark = !record.outcome.complete            ? ", cut short"
                         : gain.fallback == &record.winner() ? ", the default"
                                                             : "";
    page.add("<td class=n>{}<td class=n>{}<td class=n>{:.2f}&times;", time_text(gain.before()),
             time_text(gain.after()), gain.factor());
    page.add("<td class=kernel>{}<small>{}{}</small></tr>\n", record.winner().kernel,
             record.winner().provider, remark);
  }
  page.end_table();
}

void add_rejections(Page& page, const Section& section, bool declined) {
  const auto belongs = [&](const auto& entry) {
    return (entry.first.first == tuning::Status::unsupported) == declined;
  };
  const auto count = std::ranges::count_if(section.rejections, belongs);
  if (count == 0)
    return page.add(declined ? "" : "<p>No kernel was wrong, failed, crashed or hung.</p>\n");
  if (declined)
    page.add("<details><summary>{} declined some problems</summary>", counted(count, "kernel"));
  page.begin_table("<th>Kernel<th>Verdict<th class=n>Problems<th>For example");
  for (const auto& entry : section.rejections) {
    if (!belongs(entry)) continue;
    const auto& [kernel, tally] = entry;
    page.add("<tr><td>{}<td><em>{}</em><td class=n>{:.0f}<td>{}</tr>\n", kernel.second,
             to_string(kernel.first), tally.problems, tally.example);
  }
  page.end_table();
  if (declined) page.add("</details>\n");
}

std::string page_of(const std::string& store, const Sections& sections) {
  Page page;
  page.add("<p>{}</p>\n", store);
  if (sections.empty())
    page.add(
        "<p>The store holds no results yet. <code>narrowcast tune FILE</code> adds some.</p>\n");
  for (const auto& [setup, section] : sections) {
    page.add("<h2>{}</h2><p>Parallelism {:.0f}; {}</p>\n", setup.device, setup.parallelism,
             fmt::format("{}", fmt::join(setup.providers, ", ")));
    const auto improved =
        std::ranges::count_if(section.gains, [](const Gain& gain) { return gain.factor() > 1; });
    page.add(
        "<div class=tiles><div><b>{:.2f}&times;</b>gain, weighted by calls</div><div><b>{}</b>all "
        "calls, by default</div>"
        "<div><b>{}</b>all calls, tuned</div><div><b>{:.0f} of {:.0f}</b>problems got "
        "faster</div></div>\n",
        section.factor(), time_text(section.before), time_text(section.after), improved,
        section.gains.size());
    page.add("<h3>Winners by provider</h3>\n");
    page.begin_table("<th>Provider<th class=n>Problems<th><th class=n>Share of tuned time<th>");
    for (const auto& [provider, wins] : section.providers) {
      const double share = percent(wins.seconds, section.after);
      page.add(
          "<tr><td>{}<td class=n>{:.0f}<td class=bars><i class=tuned style=\"width:{:.1f}%\"></i>"
          "<td class=n>{:.1f}%<td class=bars><i class=tuned style=\"width:{:.1f}%\"></i></tr>\n",
          provider, wins.problems, percent(wins.problems, section.gains.size()), share, share);
    }
    page.end_table();
    page.add("<h3>Rejections</h3>\n");
    for (const bool declined : {false, true}) add_rejections(page, section, declined);
    add_gains(page, section);
  }
  return page.text + "</body></html>\n";
}

// A spreadsheet would run a cell that starts like a formula, quoted or not.
std::string csv_cell(std::string_view text) {
  const size_t first = text.find_first_not_of(' ');
  std::string cell =
      first != std::string_view::npos && std::strchr("=+-@", text[first]) != nullptr ? "\"'" : "\"";
  for (const char letter : printable(text)) cell.append(letter == '"' ? 2 : 1, letter);
  return cell + '"';
}

std::string csv_of(const Sections& sections) {
  std::string text =
      "device,op,shape,problem,restriction,default,winner,parallelism,calls,default_seconds,tuned_"
      "seconds,gain,complete\n";
  for (const auto& [setup, section] : sections) {
    for (const Gain& gain : section.gains) {
      const tuning::Record& record = *gain.record;
      for (const std::string& cell :
           {setup.device, record.key.op, record.shape, record.key.problem, record.key.restriction,
            gain.fallback->name(), record.winner().name()}) {
        text.append(csv_cell(cell)).push_back(',');
      }
      text += fmt::format("{},{:.0f},{},{},{},{}\n", setup.parallelism, gain.calls, gain.before(),
                          gain.after(), gain.factor(), record.outcome.complete);
    }
  }
  return text;
}

void write_report(const std::string& path, const std::string& text) {
  if (tuning::is_store_file(path))
    runtime::refuse("--out is '{}', which is a store; name another file", path);
  std::ofstream file(path, std::ios::binary);
  if (!file) runtime::refuse("cannot write '{}': {}", path, std::strerror(errno));
  if (!(file << text << std::flush))
    throw Error(fmt::format("writing '{}': {}", path, std::strerror(errno)));
}

}  // namespace

void run_report(const ReportArguments& arguments) {
  const std::string store = arguments.file.value_or(tuning::store_path(settings()));
  const tuning::Contents contents =
      arguments.file ? tuning::contents_of_input(store) : tuning::all_contents(store);
  const Sections sections = sections_of(contents);
  write_report(arguments.out,
               arguments.out.ends_with(".csv") ? csv_of(sections) : page_of(store, sections));

  Json devices = Json::array();
  for (const auto& [setup, section] : sections) {
    Json winners = Json::object();
    for (const auto& [provider, wins] : section.providers) winners[provider] = wins.problems;
    devices.push_back({{"device", setup.device},
                       {"parallelism", setup.parallelism},
                       {"problems", section.gains.size()},
                       {"default_seconds", section.before},
                       {"tuned_seconds", section.after},
                       {"gain", section.factor()},
                       {"winners", winners}});
    if (arguments.json) continue;
    print_text(fmt::format("{}, parallelism {}: {}, a gain of {:.2f} weighted by calls\n",
                           printable(setup.device), setup.parallelism,
                           counted(std::ssize(section.gains), "problem"), section.factor()));
  }
  arguments.json ? print_json({{"out", arguments.out}, {"devices", devices}})
                 : print_text(fmt::format("wrote {}\n", arguments.out));
}

}  // namespace narrowcast::cli
