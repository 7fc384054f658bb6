#include "cli/program.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <sstream>
#include <system_error>

namespace narrowcast::testing {
namespace {

std::vector<char*> pointers_to(Words& words) {
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  return pointers;
}

}  // namespace

Json Outcome::json() const { return Json::parse(out); }

std::vector<Json> Outcome::json_lines() const {
  std::vector<Json> lines;
  std::istringstream text(out);
  for (std::string line; std::getline(text, line);) lines.push_back(Json::parse(line));
  return lines;
}

Program::Program() {
  std::string name = std::filesystem::temp_directory_path() / "narrowcast-test-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw std::system_error(errno, std::generic_category());
  folder_ = name;
}

Program::~Program() {
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

Outcome Program::run(const Words& arguments, const std::string& output) const {
  Words words = arguments;
  words.insert(words.begin(), PROGRAM);
  return finish(start(std::move(words), output));
}

pid_t Program::start(Words command, const std::string& output) const {
  Words variables = environment_;
  variables.push_back("NARROWCAST_STORE=" + (folder_ / "store.sqlite").string());
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!std::string_view(*entry).starts_with("NARROWCAST_")) variables.emplace_back(*entry);
  }

  constexpr int kWrite = O_WRONLY | O_CREAT | O_TRUNC;
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addchdir_np(&actions, folder_.c_str());
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, output.c_str(), kWrite, 0600);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "stderr.txt", kWrite, 0600);
  pid_t child = 0;
  const int error = posix_spawn(&child, command[0].c_str(), &actions, nullptr,
                                pointers_to(command).data(), pointers_to(variables).data());
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::system_error(error, std::generic_category(), command[0]);
  return child;
}

Outcome Program::finish(pid_t child) const {
  int status = 0;
  waitpid(child, &status, 0);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), read("stdout.txt"),
          read("stderr.txt")};
}

::testing::AssertionResult Program::is_refused(const Words& arguments,
                                               std::initializer_list<std::string> parts) const {
  const Outcome outcome = run(arguments);
  if (outcome.status == 2 && outcome.out.empty() && outcome.err.starts_with("narrowcast: ") &&
      std::ranges::count(outcome.err, '\n') == 1) {
    return mentions(outcome.err, parts);
  }
  return ::testing::AssertionFailure() << "status " << outcome.status << ", output \""
                                       << outcome.out << "\", errors \"" << outcome.err << "\"";
}

void Program::write(const std::string& name, const std::string& text) const {
  std::ofstream(folder_ / name, std::ios::binary) << text;
}

std::string Program::read(const std::string& name) const {
  std::ostringstream text;
  text << std::ifstream(folder_ / name, std::ios::binary).rdbuf();
  return text.str();
}

}  // namespace narrowcast::testing
