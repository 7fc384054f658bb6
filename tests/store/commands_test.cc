// merge, export, import, prune and list, and what record mode leaves for them.
#include <sqlite3.h>
#include <unistd.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "cli/run.h"
#include "runtime/plugins.h"
#include "support/errors.h"
#include "support/random.h"
#include "tuning/fixture.h"
#include "tuning/host.h"

namespace narrowcast::testing {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using Words = std::vector<std::string>;
using tuning::Record;
using tuning::Status;

constexpr int64_t kDay = 86400;

Record record_for(const std::string& problem, const std::string& winner, int64_t tuned_at,
                  bool complete = true) {
  return {
      {"op", problem, ""},
      {"device", 2, {"p 1", "q 2"}},
      "shape",
      tuned_at,
      {{{"p", "1", "a", Status::wrong, {}, "it's \"off\"\n"}, {"q", "2", winner, Status::ok, 0.1}},
       1,
       complete}};
}

tuning::Tally tally_for(const std::string& process, int64_t calls, int64_t seen_at = 1000) {
  return {
      {{"op", "problem", ""}, "device", 2, "shape", "fp32:2:1", "x=1"}, process, calls, seen_at};
}

class Commands : public TuningTest {
 protected:
  void SetUp() override {
    TuningTest::SetUp();
    mock().own.kernels = {{"default", 0.1}, {"fast", 0.03}};
  }

  int status_of(Words words) {
    words.insert(words.begin(), "store");
    ::testing::internal::CaptureStdout();
    int status = -1;
    err = errors_of([&] { status = cli::run(words); });
    out = ::testing::internal::GetCapturedStdout();
    return status;
  }
  std::string run(const Words& words) {
    EXPECT_EQ(status_of(words), 0) << err;
    return out;
  }
  ::testing::AssertionResult is_refused(const Words& words,
                                        std::initializer_list<std::string> parts) {
    const std::string before = run({"export"});
    if (status_of(words) != 2) return ::testing::AssertionFailure() << out << err;
    const auto result = mentions(err, parts);
    EXPECT_EQ(run({"export"}), before);
    return result;
  }

  std::string store_of(const std::string& name, const tuning::Contents& contents) {
    tuning::merge_into(folder / name, contents);
    return folder / name;
  }
  std::string file_of(const std::string& name, const std::string& text) {
    std::ofstream(folder / name, std::ios::binary) << text;
    return folder / name;
  }
  std::string merged(Words words) {
    std::string target = folder / ("merged" + std::to_string(++merges));
    words.insert(words.begin(), {"merge", "--out", target});
    run(words);
    return target;
  }
  std::string export_of(const std::string& file) { return run({"export", "--file", file}); }
  Json recorded() { return Json::parse(run({"list", "--recorded", "--json"})); }

  std::string out;
  std::string err;
  int merges = 0;
};

TEST_F(Commands, MergeKeepsTheCompleteThenTheNewerAndAddsCallsOfDifferentProcesses) {
  store_of("store.sqlite",
           {{record_for("x", "old", 1), record_for("y", "whole", 1)}, {tally_for("one", 5)}});
  const std::string other = store_of(
      "other",
      {{record_for("x", "new", 2), record_for("y", "cut", 2, false), record_for("z", "only", 1)},
       {tally_for("one", 3), tally_for("two", 10)}});
  EXPECT_TRUE(mentions(run({"merge", other}), {"3 results read, 1 added, 1 replaced; 1 count "}));
  Words winners;
  for (const Record& record : records()) winners.push_back(record.winner().kernel);
  EXPECT_EQ(winners, (Words{"new", "whole", "only"}));
  EXPECT_EQ(recorded().at(0).at("calls"), 15);
  EXPECT_TRUE(mentions(run({"merge", other, settings.store}), {"0 added, 0 replaced; 0 counts"}));
}

TEST_F(Commands, MergingIsCommutativeAssociativeAndIdempotent) {
  Random random(1);
  Words files;
  for (const char* name : {"a", "b", "c"}) {
    // So few values that there are ties of every kind.
    tuning::Contents contents;
    for (int i = 0; i < 40; ++i) {
      Record record = record_for(std::to_string(random.between(0, 9)), random.one_of({"k", "l"}),
                                 random.between(1, 2), random.one_in(2));
      record.setup.parallelism = random.between(1, 2);
      record.outcome.results[1].seconds = random.one_of({0.1, 0.2});
      contents.records.push_back(record);
      contents.tallies.push_back(tally_for(std::to_string(random.between(0, 30)),
                                           random.between(1, 3), random.between(1, 3)));
    }
    files.push_back(store_of(name, contents));
  }
  const std::string all = merged(files);
  const std::string expected = export_of(all);
  EXPECT_NE(expected, export_of(files[0]));
  do {
    EXPECT_EQ(export_of(merged(files)), expected);
    EXPECT_EQ(export_of(merged({files[0], merged({files[1], files[2]})})), expected);
    EXPECT_EQ(export_of(merged({all, files[0], all})), expected);
  } while (std::ranges::next_permutation(files).found);
}

TEST_F(Commands, MergeRefusesAllIfOneInputIsBad) {
  const std::string good = store_of("good", {{record_for("x", "k", 1)}, {}});
  const std::string newer = store_of("newer", {});
  sqlite3* database = nullptr;
  ASSERT_EQ(sqlite3_open(newer.c_str(), &database), SQLITE_OK);
  EXPECT_EQ(sqlite3_exec(database, "PRAGMA user_version = 2", nullptr, nullptr, nullptr),
            SQLITE_OK);
  sqlite3_close(database);
  const std::string text = file_of("text", std::string(5000, 'x'));
  EXPECT_TRUE(is_refused({"merge", good, newer}, {newer, "a newer release"}));
  EXPECT_TRUE(is_refused({"merge", good, text}, {text, "not a database"}));
  EXPECT_TRUE(is_refused({"merge", good, folder / "absent"}, {"absent", "no such file"}));
  EXPECT_TRUE(is_refused({"merge", good, folder}, {"not a regular file"}));
  EXPECT_TRUE(is_refused({"merge", good, "--out", ""}, {"--out"}));
  EXPECT_EQ(status_of({"merge", good, "--out", text}), 1);
  EXPECT_EQ(fs::file_size(text), 5000);
  EXPECT_EQ(std::distance(fs::directory_iterator(folder), {}), 3);
}

// Files like this one must stay readable.
constexpr const char* kVersion1 = R"({"format": "narrowcast-store", "version": 1, "results": [
  {"op": "op", "shape": "shape", "problem": "x", "restriction": "", "device": "device",
   "parallelism": 2, "providers": ["p 1", "q 2"], "tuned_at": 7, "complete": true,
   "winner": "q/k", "seconds": 0.1, "candidates": [
    {"provider": "p", "version": "1", "kernel": "a", "seconds": null, "status": "wrong",
     "reason": "it's \"off\"\n"},
    {"provider": "q", "version": "2", "kernel": "k", "seconds": 0.1, "status": "ok",
     "reason": null}]}],
  "recorded": [{"op": "op", "shape": "shape", "problem": "problem", "restriction": "",
   "device": "device", "parallelism": 2, "tensors": "fp32:2:1", "parameters": "x=1",
   "process": "one", "calls": 5, "seen_at": 1000}]})";

TEST_F(Commands, ExportAndImportKeepEverything) {
  const std::string text =
      export_of(store_of("source", {{record_for("x", "k", 7)}, {tally_for("one", 5)}}));
  EXPECT_EQ(Json::parse(text), Json::parse(kVersion1));
  run({"import", file_of("marked.json", std::string("\xEF\xBB\xBF") + kVersion1 + "\r\n")});
  EXPECT_EQ(run({"export"}), text);
  run({"import", file_of("again.json", text)});
  EXPECT_EQ(run({"export"}), text);
}

TEST_F(Commands, ImportRefusesAllIfAnythingIsBad) {
  const std::string good = file_of("good.json", kVersion1);
  const auto refuses_text = [&](const std::string& text, const std::string& part) {
    return is_refused({"import", good, file_of("bad.json", text)}, {"bad.json", part});
  };
  const auto refuses_value = [&](const char* pointer, const Json& value, const std::string& part) {
    Json document = Json::parse(kVersion1);
    // Too long for a string's own bytes, so that one freed twice on the way out is noticed.
    document["results"][0]["device"] = document["recorded"][0]["device"] = std::string(99, 'x');
    document[Json::json_pointer(pointer)] = value;
    return refuses_text(document.dump(), part);
  };
  EXPECT_TRUE(refuses_value("/version", 2, "a newer release"));
  EXPECT_TRUE(refuses_value("/format", "other", "format is 'other'"));
  EXPECT_TRUE(refuses_value("/results/0/winner", "p/a", "results[0].winner is 'p/a'"));
  EXPECT_TRUE(refuses_value("/results/0/parallelism", 1e10, "results[0].parallelism"));
  EXPECT_TRUE(refuses_value("/results/0/tuned_at", 1.8e12, "in seconds"));
  EXPECT_TRUE(refuses_value("/results/0/providers/0", "p\n1", "providers[0]"));
  EXPECT_TRUE(refuses_value("/results/0/candidates/1/seconds", -1, "candidates[1].seconds is -1"));
  EXPECT_TRUE(refuses_value("/results/0/candidates/0/status", "fine", "status is 'fine'"));
  EXPECT_TRUE(refuses_value("/results/1", Json::object(), "results[1].op is missing"));
  EXPECT_TRUE(refuses_value("/recorded/0/calls", 1.5, "recorded[0].calls is 1.5"));
  EXPECT_TRUE(refuses_text(std::string(kVersion1, 200), "line 3"));
  EXPECT_TRUE(refuses_text("", "not JSON"));
  EXPECT_TRUE(refuses_text("\xFF\xFE{", "UTF-16"));
  EXPECT_TRUE(refuses_text(std::string(100'000, '[') + std::string(100'000, ']'), "an array"));
  EXPECT_TRUE(is_refused({"import", store_of("other", {})}, {"store merge"}));
  EXPECT_FALSE(fs::exists(settings.store));
}

TEST_F(Commands, PruneByAge) {
  const int64_t now = std::time(nullptr);
  store_of("store.sqlite", {{record_for("ancient", "k", now - 31 * kDay),
                             record_for("recent", "k", now - 29 * kDay)},
                            {tally_for("one", 5, now - 31 * kDay), tally_for("two", 7, now)}});
  EXPECT_TRUE(is_refused({"prune"}, {"--older-than", "--stale"}));
  for (const char* days : {"-1", "nan", "", "30d"}) {
    EXPECT_TRUE(is_refused({"prune", "--stale", "--older-than", days}, {"--older-than"})) << days;
  }
  EXPECT_TRUE(mentions(run({"prune", "--older-than", "30", "--dry-run"}),
                       {"would remove 1 tuned", "ancient"}));
  EXPECT_EQ(records().size(), 2);
  EXPECT_TRUE(
      mentions(run({"prune", "--older-than", "30"}), {"removed 1 tuned", "1 recorded", "ancient"}));
  EXPECT_EQ(only_record().key.problem, "recent");
  EXPECT_EQ(recorded().at(0).at("calls"), 7);
}

TEST_F(Commands, PruneRemovesOnlyWhatItKnowsToBeStale) {
  Problem{.m = 1}.run();
  Record elsewhere = only_record();
  elsewhere.setup.device = "another model";
  tuning::remember(settings.store, elsewhere);
  mock().own.version = {'2'};
  restart();
  Problem{.m = 2}.run();
  EXPECT_TRUE(mentions(run({"prune", "--stale"}), {"removed 1 tuned", "1x8x8"}));
  ASSERT_EQ(records().size(), 2);
  EXPECT_EQ(records()[0].setup.device, "another model");
  EXPECT_EQ(records()[1].shape, "2x8x8");
}

TEST_F(Commands, ListNamesThisHostsFile) {
  static constexpr tuning::Host kNode = {[] { return std::string("node7"); },
                                         [](const std::string&) { return 0x6969U; }};
  tuning::pretend_host(&kNode);
  Problem{}.run();
  EXPECT_TRUE(mentions(run({"list"}), {(folder / "store.node7.sqlite: 1 tuned").string()}));
  run({"merge", folder / "store.node7.sqlite", "--out", folder / "team.sqlite"});
  EXPECT_TRUE(mentions(run({"list", "--file", folder / "team.sqlite"}), {"team.sqlite: 1 tuned"}));
  tuning::pretend_host(nullptr);
}

TEST_F(Commands, RecordingUsesStoredWinnersAndNeverTimes) {
  Problem{.m = 1}.run();
  EXPECT_TRUE(recorded().empty());
  settings.tune = TuneMode::record;
  restart();
  EXPECT_EQ(Problem{.m = 1}.run(), "mock/fast");
  EXPECT_EQ(Problem{.m = 2}.run(), "mock/default");
  EXPECT_EQ(mock().events, 0);
  EXPECT_EQ(records().size(), 1);
  EXPECT_EQ(recorded().size(), 2);
  EXPECT_TRUE(mentions(run({"list", "--recorded"}), {"2 recorded problems", "gemm 2x8x8"}));
}

TEST_F(Commands, RecordingKeepsTheExactProblem) {
  settings.tune = TuneMode::record;
  settings.deterministic = true;
  for (MockKernel& kernel : mock().own.kernels) kernel.flags = NC_CANONICAL_ORDER;
  restart();
  Problem problem = {.m = 7,
                     .n = 3,
                     .k = 5,
                     .a = {.format = Format("mxfp8"), .rounding = Rounding::stochastic},
                     .b = {.dtype = DType::bf16, .layout = Layout::columns},
                     .c = Addend::in_place,
                     .bias = true};
  for (int call = 0; call < 3; ++call) problem.run();
  restart();
  problem.run();
  problem.c = Addend::separate;
  problem.run();
  problem.m = 8;  // in the same bucket
  problem.run();
  settings.tune = TuneMode::cached;
  restart();
  problem.run();
  restart();

  const Json entries = recorded();
  ASSERT_EQ(entries.size(), 3);
  EXPECT_EQ(entries[0]["calls"], 4);
  EXPECT_EQ(entries[0]["op"], "gemm");
  EXPECT_EQ(entries[0]["parallelism"], 4);
  EXPECT_EQ(entries[0]["restriction"], "deterministic");
  EXPECT_EQ(
      entries[0]["tensors"],
      "fp32:1x7x5:35,5,1 - - bf16:1x5x3:15,1,5 - - fp32:1x7x3:21,3,1 fp32:3:1 fp32:1x7x3:21,3,1");
  EXPECT_EQ(entries[0]["parameters"], "a=mxfp8:stochastic b=fp32:nearest c=d");
  EXPECT_EQ(entries[1]["parameters"], "a=mxfp8:stochastic b=fp32:nearest");
  EXPECT_EQ(entries[2]["calls"], 1);
}

TEST_F(Commands, CountsArriveAtExitAndAForkRepeatsNone) {
  settings.tune = TuneMode::record;
  restart();
  for (int call = 0; call < 10; ++call) Problem{}.run();
  std::fflush(nullptr);
  EXPECT_TRUE(succeeds(start_child([]() -> bool {
    for (int call = 0; call < 5; ++call) Problem{}.run();
    runtime::state_of(mock_device()).allocator.trim();
    std::exit(0);
  })));
  restart();
  EXPECT_EQ(recorded().at(0).at("calls"), 15);
}

TEST_F(Commands, EachOnePrintsJson) {
  const std::string other =
      store_of("other", {{record_for("x", "b", 1000), record_for("y", "b", 1000)}, {}});
  EXPECT_EQ(
      Json::parse(run({"merge", other, "--json"})),
      (Json{
          {"store", settings.store}, {"read", 2}, {"added", 2}, {"replaced", 0}, {"recorded", 0}}));
  const std::string text = run({"export", "--json"});
  EXPECT_EQ(Json::parse(run({"import", file_of("all.json", text), "--json"}))["added"], 0);
  EXPECT_EQ(Json::parse(run({"prune", "--older-than", "1", "--json"})), Json::parse(text));
  EXPECT_EQ(Json::parse(run({"list", "--json"})), Json::array());
}

}  // namespace
}  // namespace narrowcast::testing
