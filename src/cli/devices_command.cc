#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/output.h"
#include "runtime/check.h"
#include "runtime/plugins.h"

namespace narrowcast::cli {
namespace {

Json describe(Device device) {
  const runtime::DeviceState& state = runtime::state_of(device);
  Json providers = Json::array();
  for (const nc_provider* provider : runtime::providers_of(device)) {
    providers.push_back({{"name", provider->name}, {"version", provider->version}});
  }
  return {{"device", state.name},
          {"name", std::string(state.info.name)},
          {"model", std::string(state.info.model)},
          {"memory_bytes", state.info.memory_bytes},
          {"parallelism", state.table.parallelism(state.ordinal)},
          {"providers", providers}};
}

void print_as_json() {
  Json devices = Json::array();
  for (const Device device : Device::all()) devices.push_back(describe(device));
  Json plugins = Json::array();
  for (const runtime::PluginFile& file : runtime::plugin_files()) {
    const bool loaded = file.problem.empty();
    plugins.push_back({{"path", file.path},
                       {"loaded", loaded},
                       {"name", loaded ? Json(file.name) : Json()},
                       {"problem", loaded ? Json() : Json(file.problem)}});
  }
  print_json({{"devices", devices}, {"plugins", plugins}});
}

void print_as_tables() {
  Table devices = {{"device", "name", "memory", "parallelism", "providers"}};
  for (const Device device : Device::all()) {
    const runtime::DeviceState& state = runtime::state_of(device);
    std::string providers;
    for (const nc_provider* provider : runtime::providers_of(device)) {
      providers.append(providers.empty() ? "" : ", ").append(provider->name);
    }
    devices.push_back({state.name, state.info.name,
                       runtime::bytes_text(static_cast<double>(state.info.memory_bytes)),
                       std::to_string(state.table.parallelism(state.ordinal)), providers});
  }
  print_table(devices);

  Table plugins = {{"plug-in", "status"}};
  for (const runtime::PluginFile& file : runtime::plugin_files()) {
    plugins.push_back({file.path, file.problem.empty() ? "loaded as " + file.name
                                                       : "not loaded: " + file.problem});
  }
  if (plugins.size() == 1) return;
  print_text("\n");
  print_table(plugins);
}

}  // namespace

void add_devices(CLI::App& app) {
  CLI::App* command =
      app.add_subcommand("devices", "List the devices, and say why a plug-in did not load");
  command->footer("Example:\n  NARROWCAST_PLUGIN_PATH=/opt/vendor/plugins narrowcast devices");
  const auto json = std::make_shared<bool>(false);
  command->add_flag("--json", *json, "Print JSON");
  command->callback([json] { *json ? print_as_json() : print_as_tables(); });
}

}  // namespace narrowcast::cli
