// One problem with its known result, which every candidate must give.
#pragma once

#include <deque>
#include <optional>
#include <random>
#include <vector>

#include "check/check.h"
#include "runtime/kernel.h"
#include "tuning/scratch.h"

namespace narrowcast::check {

using Fault = std::optional<std::string>;

// Reports on each candidate of each provider, or that there is none.
void examine_candidates(const std::string& title, const nc_problem& problem, const Stream& stream,
                        const std::function<Fault(const runtime::Kernel&)>& find_fault,
                        const Report& report);

// Row-major, with `padding` more elements to each axis but the first.
nc_tensor padded_layout(int dtype, Sizes shape, int64_t padding = 0);

// Tensors lie between guards. All that the op does not write must stay as it was: its inputs, the
// guards, and the gaps between elements.
class Case {
 public:
  // A tensor in two copies on the host: as the op finds it, and as it must leave it.
  struct Slot {
    nc_tensor before;
    nc_tensor after;
    // For fp32 tensors. Otherwise the bits must match.
    double tolerance = 0;
  };

  // `params` must outlive the case.
  Case(std::string title, int op, const void* params, Stream stream);

  // In the order of plugin.h. `fill` writes the first values; without it they are rubbish.
  Slot& input(const nc_tensor& layout, const std::function<void(const nc_tensor&)>& fill = {});
  Slot& output(const nc_tensor& layout, const std::function<void(const nc_tensor&)>& fill = {});
  // An output that is the input of that number.
  Slot& output_over(int input);

  // From -1 to 1, the same on every platform.
  double random() { return static_cast<double>(engine_() >> 11) * 0x1p-52 - 1; }

  void run(const Report& report);

 private:
  struct Memory {
    tuning::Scratch scratch;
    std::vector<uint8_t> before;
    std::vector<uint8_t> after;
    Slot slot;
    int tensor;
  };

  nc_problem problem() const;
  Fault find_fault(const runtime::Kernel& kernel);
  static Fault compare(const Memory& memory);

  std::string title_;
  Stream stream_;
  nc_problem problem_;
  std::vector<nc_tensor> tensors_;
  std::deque<Memory> memories_;
  std::vector<uint8_t> canonical_bytes_;
  std::mt19937_64 engine_;
};

// The offset of the element with a row-major index.
int64_t offset_at(const nc_tensor& tensor, int64_t index);

}  // namespace narrowcast::check
