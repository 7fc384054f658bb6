#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <cerrno>
#include <charconv>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>
#include <optional>
#include <set>

#include "cli/commands.h"
#include "cli/loss_plot.h"
#include "cli/output.h"
#include "formats/names.h"
#include "runtime/check.h"
#include "train/trainer.h"
#include "tuning/observer.h"

namespace narrowcast::cli {
namespace {

namespace fs = std::filesystem;
using formats::quote;
using runtime::refuse;

// Numbers stay text until `number` reads them: CLI11 would take 010 as octal, and wrap -1 round.
struct Arguments {
  std::optional<std::string> data;
  std::string model = "tiny";
  std::vector<std::string> recipes = {"fp32"};
  std::string steps = "200";
  std::string batch = "16";
  std::string seq = "64";
  std::optional<std::string> learning_rate;
  std::string seed = "0";
  std::string device = "cpu";
  std::optional<std::string> out;
  bool json = false;
};

struct Run {
  std::string recipe;
  std::vector<double> losses;
  std::vector<double> seconds;
  std::optional<double> held_out_loss;
  std::string failure;
  std::vector<std::string> kernels;
};

template <class T>
T number(const char* option, const std::string& text, const char* wanted) {
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) {
    refuse("{} is {}; it must be {}", option, quote(text), wanted);
  }
  return value;
}

train::Settings settings_of(const Arguments& arguments) {
  const auto count = [](const char* option, const std::string& text) {
    return number<int64_t>(option, text, "a whole number, at least 1 and below 2^63");
  };
  train::Settings settings = train::built_in_model(arguments.model, count("--seq", arguments.seq));
  settings.batch.sequences = count("--batch", arguments.batch);
  settings.steps = count("--steps", arguments.steps);
  settings.seed = number<uint64_t>("--seed", arguments.seed, "a whole number from 0 to 2^64 - 1");
  if (arguments.learning_rate) {
    settings.learning_rate =
        number<double>("--lr", *arguments.learning_rate, "a number such as 1e-3");
  }
  settings.device = Device(arguments.device);
  train::validate(settings);
  return settings;
}

// A comma within brackets belongs to its item.
std::vector<std::string> split_list(std::string_view list) {
  std::vector<std::string> items(1);
  int depth = 0;
  for (const char c : list) {
    if (c == '(' || c == '{') ++depth;
    if (c == ')' || c == '}') --depth;
    if (c == ',' && depth <= 0) {
      items.emplace_back();
    } else if (c != ' ' || !items.back().empty()) {
      items.back() += c;
    }
  }
  for (std::string& item : items) item.erase(item.find_last_not_of(' ') + 1);
  return items;
}

// Keeps the folder inside --out, and clear of the files there.
std::string folder_name(std::string recipe) {
  std::ranges::replace_if(
      recipe, [](char c) { return c == '/' || c == '.'; }, '_');
  return recipe;
}

std::vector<train::Recipe> recipes_of(const Arguments& arguments) {
  std::vector<train::Recipe> recipes;
  std::set<std::string> folders;
  for (const std::string& list : arguments.recipes) {
    for (const std::string& item : split_list(list)) {
      recipes.push_back(train::load_recipe(item));
      if (!folders.insert(folder_name(recipes.back().name)).second) {
        refuse("two recipes are named {}; each needs its own name, which a file sets with 'name:'",
               quote(recipes.back().name));
      }
    }
  }
  return recipes;
}

// Done before training, so that a run is not lost to a wrong path.
void prepare_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (!error && access(folder.c_str(), W_OK | X_OK) != 0) error = {errno, std::generic_category()};
  if (error) {
    refuse("--out needs {} as a folder to write in: {}", quote(folder.string()), error.message());
  }
}

// A failure leaves any earlier file whole.
void write_file(const fs::path& path, std::string_view text) {
  const fs::path partial = fmt::format("{}.{}.partial", path.string(), getpid());
  std::ofstream file(partial, std::ios::binary);
  file << text;
  file.close();
  std::error_code error(file ? 0 : errno, std::generic_category());
  if (file) fs::rename(partial, path, error);
  if (file && !error) return;
  const std::string reason = error.message();
  fs::remove(partial, error);
  throw Error(fmt::format("writing {}: {}", quote(path.string()), reason));
}

Run train_with(const train::Recipe& recipe, const train::Settings& settings,
               const train::Corpus& corpus, bool json) {
  using Clock = std::chrono::steady_clock;
  Run run;
  run.recipe = recipe.name;
  const tuning::ChoiceObserver observer;
  Progress progress(recipe.name, settings.steps);
  progress.update(0, "choosing kernels");
  train::Trainer trainer(settings, recipe, corpus);
  try {
    for (int64_t step = 1; step <= settings.steps; ++step) {
      const Clock::time_point start = Clock::now();
      const double loss = trainer.step();
      const double seconds = std::chrono::duration<double>(Clock::now() - start).count();
      run.losses.push_back(loss);
      run.seconds.push_back(seconds);
      if (json) {
        print_json({{"recipe", recipe.name}, {"step", step}, {"loss", loss}, {"seconds", seconds}});
      }
      progress.update(step, fmt::format("loss {:.4f}", loss));
    }
    run.held_out_loss = trainer.held_out_loss();
  } catch (const train::Diverged& error) {
    run.failure = error.what();
  }
  run.kernels = observer.names();
  return run;
}

std::optional<double> final_loss(const Run& run) {
  return run.failure.empty() ? std::optional(run.losses.back()) : std::nullopt;
}

// The first step tunes, so it does not count.
std::optional<double> tokens_per_second(const Run& run, const train::Settings& settings) {
  if (run.seconds.size() < 2) return {};
  return static_cast<double>(settings.batch.tokens()) *
         static_cast<double>(run.seconds.size() - 1) /
         std::accumulate(run.seconds.begin() + 1, run.seconds.end(), 0.0);
}

Json summary_json(const Run& run, const train::Settings& settings) {
  const auto or_null = [](std::optional<double> value) { return value ? Json(*value) : Json(); };
  Json summary = {{"recipe", run.recipe},
                  {"held_out_loss", or_null(run.held_out_loss)},
                  {"final_loss", or_null(final_loss(run))},
                  {"tokens_per_second", or_null(tokens_per_second(run, settings))},
                  {"kernels", run.kernels}};
  if (!run.failure.empty()) summary["error"] = run.failure;
  return summary;
}

void print_summary(const std::vector<Run>& runs, const train::Settings& settings) {
  const auto cell = [](std::optional<double> value, int decimals) {
    return value ? fmt::format("{:.{}f}", *value, decimals) : "-";
  };
  Table table = {{"recipe", "final loss", "held-out loss", "tokens/s", "kernels chosen"}};
  for (const Run& run : runs) {
    std::string kernels = run.kernels.empty() ? "-" : run.kernels.front();
    if (run.kernels.size() > 1) kernels += fmt::format(" and {} more", run.kernels.size() - 1);
    table.push_back({run.recipe, cell(final_loss(run), 4), cell(run.held_out_loss, 4),
                     cell(tokens_per_second(run, settings), 0), kernels});
  }
  print_table(table);
}

std::string steps_csv(const Run& run) {
  std::string text = "step,loss,seconds\n";
  for (size_t i = 0; i < run.losses.size(); ++i) {
    text += fmt::format("{},{},{:.6f}\n", i + 1, run.losses[i], run.seconds[i]);
  }
  return text;
}

std::string plot_of(const std::vector<Run>& runs, std::string_view title) {
  std::vector<LossCurve> curves;
  curves.reserve(runs.size());
  for (const Run& run : runs) {
    curves.push_back({run.recipe,
                      run.held_out_loss ? fmt::format("held-out loss {:.4f}", *run.held_out_loss)
                                        : fmt::format("diverged after step {}", run.losses.size()),
                      run.losses});
  }
  return loss_plot(title, curves);
}

void train_all(const Arguments& arguments) {
  const std::vector<train::Recipe> recipes = recipes_of(arguments);
  const train::Settings settings = settings_of(arguments);
  const train::Corpus corpus = arguments.data
                                   ? train::Corpus::from_file(*arguments.data, settings.batch)
                                   : train::Corpus::built_in(settings.batch);
  const fs::path out = arguments.out.value_or("");
  const auto folder_of = [&](const train::Recipe& recipe) {
    return recipes.size() > 1 ? out / folder_name(recipe.name) : out;
  };
  if (arguments.out) {
    prepare_folder(out);
    for (const train::Recipe& recipe : recipes) prepare_folder(folder_of(recipe));
  }
  const std::string title = fmt::format(
      "{} ({:.3g}M parameters) on {}, {} x {} tokens a step", arguments.model,
      train::Parameters::count(settings.model) / 1e6,
      arguments.data ? fs::path(*arguments.data).filename().string() : "the built-in text",
      settings.batch.sequences, settings.batch.length);
  std::fputs(fmt::format("Training {}\n", title).c_str(), stderr);

  std::vector<Run> runs;
  std::vector<std::string> failures;
  const auto save = [&](const fs::path& path, std::string_view text) {
    try {
      write_file(path, text);
    } catch (const Error& error) {
      failures.emplace_back(error.what());  // the results are still worth printing
    }
  };
  for (const train::Recipe& recipe : recipes) {
    const Run& run = runs.emplace_back(train_with(recipe, settings, corpus, arguments.json));
    if (!run.failure.empty()) failures.push_back(fmt::format("{}: {}", run.recipe, run.failure));
    if (arguments.out) save(folder_of(recipe) / "loss.csv", steps_csv(run));
  }
  if (arguments.out) save(out / "loss.svg", plot_of(runs, title));

  if (arguments.json) {
    for (const Run& run : runs) print_json(summary_json(run, settings));
  } else {
    print_summary(runs, settings);
  }
  if (!failures.empty()) throw Error(fmt::format("{}", fmt::join(failures, "; ")));
  if (arguments.out) {
    std::fputs(fmt::format("Loss curves: {}\n", (out / "loss.svg").string()).c_str(), stderr);
  }
}

}  // namespace

void add_train(CLI::App& app) {
  const auto arguments = std::make_shared<Arguments>();
  CLI::App* command = app.add_subcommand(
      "train", "Train a transformer once per recipe, from the same weights and batches");
  command->footer("Example:\n  narrowcast train --data book.txt --recipe fp32,mxfp8 --out run");
  const auto option = [&](const char* name, const char* type, auto& value,
                          const std::string& help) {
    return command->add_option(name, value, help)->type_name(type);
  };
  option("--data", "FILE", arguments->data, "Any file, read as bytes (default: a built-in text)");
  option("--model", "NAME", arguments->model, "tiny or gpt2, from random weights (default: tiny)");
  option("--recipe", "R,...", arguments->recipes,
         fmt::format("{} or a YAML file (default: fp32)", fmt::join(train::recipe_names(), ", ")))
      ->allow_extra_args(false);
  option("--steps", "N", arguments->steps, "Optimiser steps (default: " + arguments->steps + ")");
  option("--batch", "B", arguments->batch, "Sequences a step (default: " + arguments->batch + ")");
  option("--seq", "T", arguments->seq, "Tokens a sequence (default: " + arguments->seq + ")");
  option("--lr", "X", arguments->learning_rate,
         "The peak learning rate (default: 2e-3 for tiny, 6e-4 for gpt2)");
  option("--seed", "S", arguments->seed,
         "For weights, batches and stochastic rounding (default: 0)");
  option("--device", "D", arguments->device, "One of `narrowcast devices` (default: cpu)");
  option("--out", "DIR", arguments->out, "A folder for loss.svg, and each recipe's loss.csv");
  command->add_flag("--json", arguments->json, "Print a JSON line per step, then one per recipe");
  command->callback([arguments] { train_all(*arguments); });
}

}  // namespace narrowcast::cli
