#include "cli/train_results.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "cli/loss_plot.h"
#include "cli/output.h"

namespace narrowcast::cli {
namespace {

std::optional<double> final_loss(const RecipeResult& result) {
  return result.failure.empty() ? std::optional(result.history.back().loss) : std::nullopt;
}

// A process's first step tunes, so it does not count.
std::optional<double> tokens_per_second(const RecipeResult& result, int64_t tokens_per_step) {
  double tokens = 0;
  double seconds = 0;
  for (size_t i = result.resumed_steps + 1; i < result.history.size(); ++i) {
    tokens += static_cast<double>(tokens_per_step);
    seconds += result.history[i].seconds;
  }
  return tokens > 0 ? std::optional(tokens / seconds) : std::nullopt;
}

Json recipe_json(const RecipeResult& result, int64_t tokens_per_step) {
  const auto or_null = [](std::optional<double> value) { return value ? Json(*value) : Json(); };
  Json summary = {{"recipe", result.recipe},
                  {"held_out_loss", or_null(result.held_out_loss)},
                  {"final_loss", or_null(final_loss(result))},
                  {"tokens_per_second", or_null(tokens_per_second(result, tokens_per_step))},
                  {"kernels", result.kernels}};
  if (!result.failure.empty()) summary["error"] = result.failure;
  return summary;
}

std::vector<std::string> recipe_row(const RecipeResult& result, int64_t tokens_per_step) {
  const auto cell = [](std::optional<double> value, int decimals) {
    return value ? fmt::format("{:.{}f}", *value, decimals) : "-";
  };
  std::string kernels = result.kernels.empty() ? "-" : result.kernels.front();
  if (result.kernels.size() > 1) kernels += fmt::format(" and {} more", result.kernels.size() - 1);
  return {result.recipe, cell(final_loss(result), 4), cell(result.held_out_loss, 4),
          cell(tokens_per_second(result, tokens_per_step), 0), kernels};
}

}  // namespace

void print_step_json(const std::string& recipe, int64_t step, const train::StepRecord& record) {
  print_json({{"recipe", recipe},
              {"step", step},
              {"loss", record.loss},
              {"seconds", record.seconds},
              {"gradient_norm", record.gradient_norm}});
}

void print_results(const std::vector<RecipeResult>& results, int64_t tokens_per_step, bool json) {
  if (json) {
    for (const RecipeResult& result : results) print_json(recipe_json(result, tokens_per_step));
    return;
  }
  Table table = {{"recipe", "final loss", "held-out loss", "tokens/s", "kernels chosen"}};
  for (const RecipeResult& result : results) table.push_back(recipe_row(result, tokens_per_step));
  print_table(table);
}

std::string steps_csv(const std::vector<train::StepRecord>& history) {
  std::string text = "step,loss,seconds,gradient_norm\n";
  int64_t step = 0;
  for (const auto& [loss, gradient_norm, seconds] : history) {
    text += fmt::format("{},{},{:.6f},{}\n", ++step, loss, seconds, gradient_norm);
  }
  return text;
}

std::string plot_of(const std::vector<RecipeResult>& results, std::string_view title) {
  std::vector<LossCurve> curves;
  curves.reserve(results.size());
  for (const RecipeResult& result : results) {
    std::vector<double> losses;
    losses.reserve(result.history.size());
    for (const train::StepRecord& record : result.history) losses.push_back(record.loss);
    curves.push_back({result.recipe,
                      result.held_out_loss
                          ? fmt::format("held-out loss {:.4f}", *result.held_out_loss)
                          : fmt::format("diverged after step {}", losses.size()),
                      losses});
  }
  return loss_plot(title, curves);
}

}  // namespace narrowcast::cli
