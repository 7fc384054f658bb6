#include "cli/worker_commands.h"

#include <cmath>

#include "cli/commands.h"
#include "formats/names.h"
#include "runtime/check.h"
#include "workers/environment.h"

namespace narrowcast::cli {
namespace {

// CLI11 would read 010 as eight.
CLI::Option* add_count(CLI::App& command, const std::string& name, std::optional<int>& count,
                       int least, int most, const char* help) {
  const auto read = [name, &count, least, most](const std::string& text) {
    count = workers::natural(text);
    if (count >= least && count <= most) return;
    runtime::refuse("{} is {}; it must be a whole number from {} to {}", name, formats::quote(text),
                    least, most);
  };
  return command.add_option_function<std::string>(name, read, help)->type_name("INT");
}

void add_seconds(CLI::App& command, const std::string& name, std::optional<double>& seconds,
                 const char* help) {
  const auto read = [name, &seconds](const std::string& text) {
    char* end = nullptr;
    seconds = std::strtod(text.c_str(), &end);
    if (*end == '\0' && *seconds > 0 && std::isfinite(*seconds)) return;
    runtime::refuse("{} is {}; it must be a number of seconds above 0", name, formats::quote(text));
  };
  command.add_option_function<std::string>(name, read, help)->type_name("SECONDS");
}

CLI::Option* add_text(CLI::App& command, const std::string& name, std::optional<std::string>& text,
                      const char* help) {
  const auto read = [name, &text](const std::string& given) {
    if (given.empty()) runtime::refuse("{} is empty", name);
    text = given;
  };
  return command.add_option_function<std::string>(name, read, help);
}

}  // namespace

void add_tune(CLI::App& app, const std::vector<std::string>& program) {
  constexpr int kMost = 8192;
  CLI::App& tune =
      *app.add_subcommand("tune", "Tune the GEMMs of workload files, on many devices or hosts");
  tune.footer(
      "Examples:\n  narrowcast tune hipblaslt.log --devices all --budget 600\n"
      "  mpirun -n 16 narrowcast tune shapes.csv");
  const auto arguments = std::make_shared<TuneArguments>();
  arguments->program = program;
  tune.add_option("files", arguments->files,
                  "Tensile YAML, bench logs and profiles, TunableOp or M,N,K CSV, or a store with "
                  "recorded calls")
      ->required()
      ->type_name("FILE");
  add_text(tune, "--device", arguments->device,
           "The kind of device, such as cpu or cuda; by default this host's GPUs, else the CPU")
      ->type_name("KIND");
  CLI::Option* devices =
      add_text(tune, "--devices", arguments->devices,
               "Positions within the job's slice, as 1,2,3, or all; by default one")
          ->type_name("LIST");
  add_count(tune, "--workers", arguments->workers, 1, kMost,
            "Use the first N devices, or N parts of the CPUs")
      ->excludes(devices);
  add_count(tune, "--threads", arguments->threads, 1, kMost,
            "Tune for CPU programs that run this many threads");
  add_seconds(tune, "--budget", arguments->budget,
              "Stop after this long, having spent it where the run time is");
  add_seconds(tune, "--timeout", arguments->timeout,
              "When a kernel counts as hung; by default 30 s, and more for large problems");
  add_text(tune, "--logs", arguments->logs,
           "The folder for the workers' logs; by default beside the store")
      ->type_name("DIR");
  tune.add_flag("--list", arguments->list, "Only print the problems, unsupported ones too");
  tune.add_flag("--json", arguments->json, "Print JSON");
  tune.callback([arguments] { run_tune(*arguments); });
}

void add_pin(CLI::App& app, const std::vector<std::string>& command) {
  CLI::App& pin = *app.add_subcommand(
      "pin", "Run the command after -- on this worker's device, or print the choice");
  pin.footer("Example:\n  mpirun -n 8 narrowcast pin -- python train.py");
  const auto arguments = std::make_shared<PinArguments>();
  arguments->command = command;
  PinOptions& options = arguments->options;
  add_count(pin, "--worker", options.worker, 0, INT32_MAX,
            "This worker's number; by default from pytest-xdist, torchrun, MPI or Slurm");
  add_count(pin, "--workers", options.workers, 1, INT32_MAX, "How many workers divide the CPUs");
  pin.add_option("--vendor", options.vendor,
                 "amd, nvidia, metax or cpu; by default this host's GPUs, else the CPU");
  add_count(pin, "--device-count", options.device_count, 1, 1 << 16,
            "The GPUs that could be opened without a mask; by default they are counted");
  pin.add_flag("--json", arguments->json, "Print JSON");
  pin.callback([arguments] { run_pin(*arguments); });
}

void add_report(CLI::App& app) {
  CLI::App& report =
      *app.add_subcommand("report", "Write one HTML page on the store: default against tuned");
  report.footer("Example:\n  narrowcast report --out tuning.html");
  const auto arguments = std::make_shared<ReportArguments>();
  report
      .add_option("--out", arguments->out,
                  "The page; a name that ends in .csv gets its table instead")
      ->capture_default_str()
      ->type_name("FILE");
  add_text(report, "--file", arguments->file, "Another store than the current one")
      ->type_name("FILE");
  report.add_flag("--json", arguments->json, "Print the figures as JSON");
  report.callback([arguments] { run_report(*arguments); });
}

}  // namespace narrowcast::cli
