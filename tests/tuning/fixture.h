#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <functional>
#include <string>

#include "narrowcast/ops.h"
#include "narrowcast/tuning.h"
#include "tuning/mock_device.h"
#include "tuning/store.h"
#include "tuning/tuner.h"

namespace narrowcast::testing {

enum class Layout : uint8_t { rows, columns, padded, reversed, strided, repeated };
enum class Addend : uint8_t { none, separate, in_place };

struct Side {
  Format format = {};
  Rounding rounding = Rounding::nearest;
  DType dtype = DType::fp32;
  Layout layout = Layout::rows;
  bool encoded = false;  // by rows or by columns
  bool shared = false;
};

// A GEMM on zeros: the tuner brings its own data.
struct Problem {
  int64_t m = 8;
  int64_t n = 8;
  int64_t k = 8;
  int64_t batch = 1;
  Side a = {};
  Side b = {};
  DType d_type = DType::fp32;
  Layout d_layout = Layout::rows;
  Addend c = Addend::none;
  Layout c_layout = Layout::rows;
  bool bias = false;

  // Returns the "provider/kernel" that ran.
  std::string run(Device device = mock_device()) const;
};

// Each test starts with an empty store, default settings and a mock without kernels.
class TuningTest : public ::testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;

  // Like a new process with these settings: it knows only the store.
  void restart();
  void use_fresh_store();
  std::vector<tuning::Record> records() const { return tuning::all_records(settings.store); }
  tuning::Record only_record() const;
  tuning::Result result_of(const std::string& kernel) const;

  std::filesystem::path folder;
  Settings settings;
  tuning::Limits limits;
};

// What `action` wrote to standard error.
std::string errors_of(const std::function<void()>& action);

// Runs `body` in a forked process, which exits with 0 if it returns true.
pid_t start_child(const std::function<bool()>& body);
bool succeeds(pid_t child);

}  // namespace narrowcast::testing
