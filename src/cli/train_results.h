// What `narrowcast train` prints and plots.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "train/trainer.h"

namespace narrowcast::cli {

struct RecipeResult {
  std::string recipe;
  std::vector<train::StepRecord> history;
  size_t resumed_steps = 0;
  std::optional<double> held_out_loss;
  std::string failure;  // why it diverged
  std::vector<std::string> kernels;
};

void print_step_json(const std::string& recipe, int64_t step, const train::StepRecord& record);
void print_results(const std::vector<RecipeResult>& results, int64_t tokens_per_step, bool json);

std::string steps_csv(const std::vector<train::StepRecord>& history);
std::string plot_of(const std::vector<RecipeResult>& results, std::string_view title);

}  // namespace narrowcast::cli
