// Finding out which kernels a piece of work used.
#pragma once

#include <string>
#include <vector>

#include "runtime/kernel.h"

namespace narrowcast::tuning {

// While it lives, collects the kernels that tuned ops choose on this thread. Observers may nest.
class ChoiceObserver {
 public:
  ChoiceObserver();
  ~ChoiceObserver();
  ChoiceObserver(const ChoiceObserver&) = delete;
  ChoiceObserver& operator=(const ChoiceObserver&) = delete;

  // Distinct "provider/kernel" names, in the order of first use.
  const std::vector<std::string>& names() const { return names_; }

  // Tells this thread's observers. Allocates only for a name that is new to one.
  static void notify(const runtime::Candidate& choice);

 private:
  ChoiceObserver* outer_;
  std::vector<std::string> names_;
};

// "provider/kernel"
std::string name_of(const runtime::Candidate& candidate);

}  // namespace narrowcast::tuning
