// The store under many processes, and under every way a file can be of no use.
#include <sqlite3.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <set>

#include "support/errors.h"
#include "support/random.h"
#include "tuning/fixture.h"

namespace narrowcast::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;
using tuning::Record;
using tuning::Status;

std::string contents_of(const std::string& path) {
  std::stringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

void execute(const std::string& path, const char* sql) {
  sqlite3* database = nullptr;
  EXPECT_EQ(sqlite3_open(path.c_str(), &database), SQLITE_OK);
  EXPECT_EQ(sqlite3_exec(database, sql, nullptr, nullptr, nullptr), SQLITE_OK);
  sqlite3_close(database);
}

Record record_for(const std::string& problem, const std::string& winner = "b") {
  return {
      {"op", problem, ""},
      {"device", 2, {"p 1", "q 2"}},
      "shape",
      1000,
      {{{"p", "1", "a", Status::wrong, {}, "it's \"off\""}, {"q", "2", winner, Status::ok, 0.25}},
       1,
       true}};
}

class Store : public TuningTest {
 protected:
  void SetUp() override {
    TuningTest::SetUp();
    mock().own.kernels = {{"default", 0.1}, {"fast", 0.03}};
  }

  // Tunes two problems, and returns the only line on standard error.
  std::string warning_while_tuning() {
    restart();
    std::string errors = errors_of([] {
      EXPECT_EQ(Problem{.m = 1}.run(), "mock/fast");
      EXPECT_EQ(Problem{.m = 2}.run(), "mock/fast");
    });
    EXPECT_EQ(std::ranges::count(errors, '\n'), 1) << errors;
    return errors;
  }

  void expect_set_aside(const std::string& suffix) {
    const std::string before = contents_of(settings.store);
    EXPECT_TRUE(mentions(warning_while_tuning(), {"damaged", settings.store + suffix}));
    EXPECT_EQ(contents_of(settings.store + suffix), before);
    EXPECT_EQ(records().size(), 2);
  }

  void expect_untouched(const std::string& reason) {
    const std::string before = contents_of(settings.store);
    EXPECT_THAT(warning_while_tuning(), HasSubstr(reason));
    EXPECT_TRUE(refuses<Error>([&] { records(); }, {settings.store, reason}));
    EXPECT_EQ(contents_of(settings.store), before);
    EXPECT_EQ(std::distance(fs::directory_iterator(folder), {}), 1);
  }
};

TEST_F(Store, KeepsEveryField) {
  const Record written = record_for("problem");
  tuning::remember(settings.store, written);
  EXPECT_TRUE(tuning::recall(settings.store, {"op", "problem", "deterministic"}).empty());
  const Record read = tuning::recall(settings.store, written.key).at(0);
  EXPECT_EQ(read.setup, written.setup);
  EXPECT_EQ(read.shape, "shape");
  EXPECT_EQ(read.tuned_at, 1000);
  EXPECT_EQ(read.winner().name(), "q/b");
  EXPECT_EQ(read.winner().seconds, 0.25);
  EXPECT_EQ(read.outcome.results.at(0).status, Status::wrong);
  EXPECT_EQ(read.outcome.results.at(0).reason, "it's \"off\"");
  EXPECT_FALSE(read.outcome.results.at(0).seconds);
}

TEST_F(Store, ASearchCutShortNeverReplacesACompleteOne) {
  tuning::remember(settings.store, record_for("problem", "first"));
  Record partial = record_for("problem", "partial");
  partial.outcome.complete = false;
  tuning::remember(settings.store, partial);
  EXPECT_EQ(only_record().winner().kernel, "first");
  tuning::remember(settings.store, record_for("problem", "second"));
  EXPECT_EQ(only_record().winner().kernel, "second");
}

TEST_F(Store, ReadingCreatesNothingAndWritingCreatesFolders) {
  settings.store = folder / "new" / "folder" / "store.sqlite";
  EXPECT_TRUE(records().empty());
  EXPECT_TRUE(tuning::recall(settings.store, {}).empty());
  EXPECT_TRUE(fs::is_empty(folder));
  tuning::remember(settings.store, record_for("problem"));
  EXPECT_EQ(records().size(), 1);
}

TEST_F(Store, AnEmptyFileIsAnEmptyStore) {
  std::ofstream(settings.store).close();
  EXPECT_EQ(errors_of([] { Problem{}.run(); }), "");
  EXPECT_EQ(records().size(), 1);
}

TEST_F(Store, DamagedStoresAreSetAsideAndNeverOverwritten) {
  std::ofstream(settings.store) << std::string(5000, 'x');
  EXPECT_TRUE(refuses<Error>([&] { records(); }, {settings.store, "not a database"}));
  expect_set_aside(".damaged");
  fs::resize_file(settings.store, fs::file_size(settings.store) / 2);
  expect_set_aside(".damaged-2");
  execute(settings.store, "DROP TABLE candidates");
  expect_set_aside(".damaged-3");
  execute(settings.store, "UPDATE searches SET winner = 99");
  expect_set_aside(".damaged-4");
  EXPECT_EQ(contents_of(settings.store + ".damaged"), std::string(5000, 'x'));
}

TEST_F(Store, NoFlippedByteStopsTheComputation) {
  Problem{}.run();
  const std::string healthy = contents_of(settings.store);
  std::vector<size_t> used;
  for (size_t i = 0; i < healthy.size(); ++i) {
    if (healthy[i] != 0) used.push_back(i);
  }
  Random random(3);
  for (int i = 0; i < 60; ++i) {
    std::string damaged = healthy;
    damaged[used[random.bits() % used.size()]] = static_cast<char>(random.bits());
    settings.store = folder / std::to_string(i);
    std::ofstream(settings.store, std::ios::binary) << damaged;
    restart();
    errors_of([] { Problem{}.run(); });
  }
}

TEST_F(Store, ANewerStoreIsLeftUntouched) {
  tuning::remember(settings.store, record_for("problem"));
  execute(settings.store, "PRAGMA user_version = 2; DROP TABLE candidates");
  expect_untouched("a newer release");
}

TEST_F(Store, AnotherProgramsDatabaseIsLeftUntouched) {
  execute(settings.store, "CREATE TABLE contacts (name)");
  expect_untouched("another program");
}

TEST_F(Store, APlaceThatCannotHoldAStoreGivesOneWarning) {
  std::ofstream(folder / "file") << "text";
  settings.store = folder / "file" / "store.sqlite";
  EXPECT_THAT(warning_while_tuning(), HasSubstr(settings.store));
  settings.store = folder;
  EXPECT_THAT(warning_while_tuning(), HasSubstr("not a regular file"));
}

TEST_F(Store, AReadOnlyStoreIsUsedAndGivesOneWarning) {
  Problem{.m = 3}.run();
  fs::permissions(settings.store, fs::perms(0444));
  fs::permissions(folder, fs::perms(0755));
  constexpr uid_t kNobody = 65534;  // since no permission stops root
  const auto drop_root = [] { return geteuid() != 0 || setuid(kNobody) == 0; };
  if (!succeeds(start_child([&] { return drop_root() && fs::exists(settings.store); }))) {
    GTEST_SKIP() << "root cannot become a user who reaches the temporary folder";
  }
  EXPECT_TRUE(succeeds(start_child([&] {
    restart();
    return drop_root() && Problem{.m = 3}.run() == "mock/fast" && mock().events == 0 &&
           mentions(warning_while_tuning(), {"cannot write"}) && !HasFailure();
  })));
}

TEST_F(Store, AFullDiskLosesNothing) {
  tuning::remember(settings.store, record_for("problem"));
  EXPECT_TRUE(succeeds(start_child([&] {
    const rlimit limit = {1024, 1024};
    std::signal(SIGXFSZ, SIG_IGN);
    return setrlimit(RLIMIT_FSIZE, &limit) == 0 &&
           mentions(warning_while_tuning(), {"cannot write"}) && !HasFailure();
  })));
  EXPECT_EQ(only_record().key.problem, "problem");
}

TEST_F(Store, ProcessesThatMeetADamagedStoreTogetherMoveItOnce) {
  std::ofstream(settings.store) << std::string(5000, 'x');
  std::vector<pid_t> children(6);
  errors_of([&] {
    for (size_t i = 0; i < children.size(); ++i) {
      children[i] = start_child([&] {
        tuning::remember(settings.store, record_for(std::to_string(i)));
        return true;
      });
    }
    for (const pid_t child : children) EXPECT_TRUE(succeeds(child));
  });
  EXPECT_EQ(records().size(), children.size());
  EXPECT_EQ(std::distance(fs::directory_iterator(folder), {}), 2);
}

TEST_F(Store, KilledWritersLoseNoFinishedResult) {
  constexpr int kWriters = 4;
  constexpr int kRounds = 12;
  Random random(4);
  std::set<std::string> finished;
  for (int round = 0; round < kRounds; ++round) {
    std::array<int, 2> ends{};
    ASSERT_EQ(pipe(ends.data()), 0);
    std::vector<pid_t> children(kWriters);
    for (int writer = 0; writer < kWriters; ++writer) {
      children[writer] = start_child([&] {
        for (int id = round * kWriters + writer;; id += kRounds * kWriters) {
          tuning::remember(settings.store, record_for(std::to_string(id)));
          if (write(ends[1], &id, sizeof id) < 0) return false;
        }
      });
    }
    close(ends[1]);
    const auto collect = [&] {
      int id = 0;
      if (read(ends[0], &id, sizeof id) != sizeof id) return false;
      return finished.insert(std::to_string(id)).second;
    };
    EXPECT_TRUE(collect());
    usleep(random.between(0, 20'000));
    for (const pid_t child : children) kill(child, SIGKILL);
    for (const pid_t child : children) EXPECT_FALSE(succeeds(child));
    while (collect()) continue;
    close(ends[0]);

    std::set<std::string> stored;
    for (const Record& record : records()) stored.insert(record.key.problem);
    ASSERT_TRUE(std::ranges::includes(stored, finished));
  }
}

}  // namespace
}  // namespace narrowcast::testing
