#include "tuning/settings.h"

#include <cstdlib>
#include <map>
#include <optional>

#include "support/errors.h"

namespace narrowcast::testing {
namespace {

// Starts with none of the variables set, and puts them back.
class Environment : public ::testing::Test {
 protected:
  void SetUp() override {
    for (const char* name :
         {"NARROWCAST_TUNE", "NARROWCAST_STORE", "NARROWCAST_KERNEL", "NARROWCAST_DETERMINISTIC",
          "NARROWCAST_LOG", "XDG_CACHE_HOME", "HOME"}) {
      const char* value = std::getenv(name);
      saved_[name] = value != nullptr ? std::optional<std::string>(value) : std::nullopt;
      unsetenv(name);
    }
  }
  void TearDown() override {
    for (const auto& [name, value] : saved_) {
      value ? set(name.c_str(), value->c_str()) : static_cast<void>(unsetenv(name.c_str()));
    }
  }
  static void set(const char* name, const char* value) { setenv(name, value, 1); }

 private:
  std::map<std::string, std::optional<std::string>> saved_;
};

TEST_F(Environment, EmptyVariablesMeanTheDefaults) {
  set("NARROWCAST_TUNE", "");
  const Settings found = tuning::settings_from_environment();
  EXPECT_EQ(found.tune, TuneMode::on);
  EXPECT_EQ(found.store + found.kernel, "");
  EXPECT_FALSE(found.deterministic || found.log);
}

TEST_F(Environment, EachVariableIsRead) {
  set("NARROWCAST_TUNE", "cached");
  set("NARROWCAST_STORE", "my.sqlite");
  set("NARROWCAST_KERNEL", "a/b");
  set("NARROWCAST_DETERMINISTIC", "1");
  set("NARROWCAST_LOG", "info");
  const Settings found = tuning::settings_from_environment();
  EXPECT_EQ(found.tune, TuneMode::cached);
  EXPECT_EQ(found.store, "my.sqlite");
  EXPECT_EQ(found.kernel, "a/b");
  EXPECT_TRUE(found.deterministic && found.log);
}

TEST_F(Environment, ABadValueIsNamedWithTheGoodOnes) {
  set("NARROWCAST_LOG", "debug");
  EXPECT_REFUSED(tuning::settings_from_environment(), "NARROWCAST_LOG", "'debug'", "info");
  set("NARROWCAST_DETERMINISTIC", "yes");
  EXPECT_REFUSED(tuning::settings_from_environment(), "NARROWCAST_DETERMINISTIC", "'yes'", "0, 1");
  set("NARROWCAST_TUNE", "of");
  EXPECT_REFUSED(tuning::settings_from_environment(), "NARROWCAST_TUNE", "'of'", "on, cached, off");
  EXPECT_REFUSED(configure({.tune = static_cast<TuneMode>(9), .store = "", .kernel = ""}), "9");
}

TEST_F(Environment, TheStoreLiesInTheXdgCacheFolder) {
  Settings settings;
  EXPECT_EQ(tuning::store_path(settings), "");
  set("HOME", "/home/user");
  set("XDG_CACHE_HOME", "relative");
  EXPECT_EQ(tuning::store_path(settings), "/home/user/.cache/narrowcast/tuning.sqlite");
  set("XDG_CACHE_HOME", "/cache");
  EXPECT_EQ(tuning::store_path(settings), "/cache/narrowcast/tuning.sqlite");
  settings.store = "mine.sqlite";
  EXPECT_EQ(tuning::store_path(settings), "mine.sqlite");
}

}  // namespace
}  // namespace narrowcast::testing
