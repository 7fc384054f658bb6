// The GEMMs that users' files name, each with its number of calls.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tuning/contents.h"

namespace narrowcast::workloads {

struct Operand {
  std::string type = "fp32";  // in memory: a wide type, or the format of its codes
  std::string format = {};    // what a wide operand is rounded to, if anything
  bool transposed = false;
  bool shared = false;  // by the batch
  int64_t ld = 0;       // the distance between stored rows
  // NOLINTNEXTLINE(modernize-use-nullptr): clang-tidy 14 misreads the generated code.
  auto operator<=>(const Operand&) const = default;
};

enum class Addend : uint8_t { none, apart, in_place };

// Row-major: D (m x n) = A (m x k) times B (k x n).
struct Problem {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int64_t batch = 1;  // or the number of groups
  std::string op = "gemm";
  Operand a = {};
  Operand b = {};
  std::string d_type = "fp32";
  int64_t ldc = 0;
  int64_t ldd = 0;
  Addend c = Addend::none;
  bool bias = false;
  std::string unsupported = {};  // why it cannot be run
  // Only of a recorded call, whose strides and roundings the fields above may not tell.
  std::string tensors = {};
  std::string parameters = {};
  std::string restriction = {};
  // NOLINTNEXTLINE(modernize-use-nullptr): clang-tidy 14 misreads the generated code.
  auto operator<=>(const Problem&) const = default;
};

struct Workload {
  std::map<Problem, int64_t> calls;
  std::vector<tuning::Tally> recorded;            // as the stores among the files had them
  std::optional<std::vector<int>> devices;        // what a Tensile file asks for; empty is all
  std::map<std::string, int64_t> other_routines;  // calls that are no GEMM
};

// Adds a file or a pipe, whose kind is told by its content. Throws InvalidArgument, naming the
// file and the line, unless all of it can be read.
void read_workload(const std::string& path, Workload& workload);
void read_workload(std::istream& text, const std::string& name, Workload& workload);
void add_recorded(const std::vector<tuning::Tally>& tallies, Workload& workload);

// The call that a supported problem stands for, on no device.
tuning::ExactProblem call_of(const Problem& problem);

}  // namespace narrowcast::workloads
