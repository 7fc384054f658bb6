#include "tuning/observer.h"

#include <algorithm>

namespace narrowcast::tuning {
namespace {

thread_local ChoiceObserver* innermost = nullptr;

bool is_name_of(std::string_view name, const runtime::Candidate& candidate) {
  const std::string_view provider = candidate.provider->name;
  return name.size() == provider.size() + 1 + candidate.kernel.size() &&
         name.starts_with(provider) && name[provider.size()] == '/' &&
         name.ends_with(candidate.kernel);
}

}  // namespace

ChoiceObserver::ChoiceObserver() : outer_(innermost) { innermost = this; }

ChoiceObserver::~ChoiceObserver() { innermost = outer_; }

void ChoiceObserver::notify(const runtime::Candidate& choice) {
  const auto matches = [&](const std::string& name) { return is_name_of(name, choice); };
  for (ChoiceObserver* observer = innermost; observer != nullptr; observer = observer->outer_) {
    if (std::ranges::none_of(observer->names_, matches)) {
      observer->names_.push_back(name_of(choice));
    }
  }
}

std::string name_of(const runtime::Candidate& candidate) {
  return std::string(candidate.provider->name) + '/' + candidate.kernel;
}

}  // namespace narrowcast::tuning
