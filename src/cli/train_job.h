// `narrowcast train`, from its parsed options to its results.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace narrowcast::cli {

// Numbers stay text until the job reads them: CLI11 would take 010 as octal, and wrap -1 round.
struct TrainArguments {
  std::optional<std::string> data;
  std::string model = "tiny";
  std::vector<std::string> recipes = {"fp32"};
  std::string steps = "200";
  std::string batch = "16";
  std::optional<std::string> micro_batch;
  std::string seq = "64";
  std::optional<std::string> learning_rate;
  std::string seed = "0";
  std::string device = "cpu";
  std::optional<std::string> out;
  std::optional<std::string> save_every;
  bool resume = false;
  bool json = false;
};

void run_train(const TrainArguments& arguments);

}  // namespace narrowcast::cli
