#include "workers/tune/crew.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <utility>

#include "tuning/settings.h"
#include "workers/tune/worker.h"

namespace narrowcast::workers {
namespace {

using Words = std::vector<std::string>;

constexpr double kStartTimeout = 120;
constexpr int kMostFailedStarts = 3;
// A process that is stuck in a driver may not die at all.
constexpr int kDeathMilliseconds = 10'000;
constexpr int kFarewellMilliseconds = 500;

Words environment_with(const Variables& changes) {
  Words entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string name(*entry, std::strcspn(*entry, "="));
    if (!is_rank_variable(name) && !changes.contains(name)) entries.emplace_back(*entry);
  }
  for (const auto& [name, value] : changes) entries.push_back(fmt::format("{}={}", name, value));
  return entries;
}

std::string cause_of_death(int status) {
  if (!WIFSIGNALED(status)) return fmt::format("exited with status {}", WEXITSTATUS(status));
  const int signal = WTERMSIG(status);
  return fmt::format("{} ({})", signal == SIGKILL || signal == SIGTERM ? "was killed" : "crashed",
                     strsignal(signal));
}

}  // namespace

// Owns a file descriptor, and keeps it clear of the numbers that a worker expects.
class Descriptor {
 public:
  Descriptor() = default;
  Descriptor(int opened, const char* what) {
    if (opened >= 0) number_ = fcntl(opened, F_DUPFD_CLOEXEC, kPulseDescriptor + 1);
    const int cause = errno;
    if (opened >= 0) close(opened);
    if (number_ < 0) throw Error(fmt::format("{}: {}", what, std::strerror(cause)));
  }
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }
  int get() const { return number_; }

 private:
  int number_ = -1;
};

double AwakeClock::now() {
  const auto time = std::chrono::steady_clock::now();
  return seconds_ += std::min(Seconds(time - std::exchange(last_, time)).count(), 1.0);
}

class Crew::Process {
 public:
  Process(int number, Words program, Post post, std::string log_file)
      : number_(number),
        words_(std::move(program)),
        post_(std::move(post)),
        log_file_(std::move(log_file)),
        memory_(memfd_create("narrowcast-pulse", MFD_CLOEXEC), "sharing memory with a worker") {
    words_.insert(words_.end(),
                  {std::string(kWorkerArgument), post_.device, fmt::to_string(post_.memory_share)});
    if (ftruncate(memory_.get(), sizeof(Pulse)) == 0) pulse_ = map_pulse(memory_.get());
    if (pulse_ == nullptr)
      throw Error(fmt::format("sharing memory with a worker: {}", std::strerror(errno)));
    try {
      log_ = Descriptor(open(log_file_.c_str(), O_WRONLY | O_CREAT | O_APPEND, 0666),
                        log_file_.c_str());
    } catch (const Error& error) {
      tuning::warn_once("logs", fmt::format("the workers keep no log: {}", error.what()));
      log_file_.clear();
      log_ = Descriptor(open("/dev/null", O_WRONLY), "/dev/null");
    }
    start();
  }
  ~Process() {
    // An idle worker ends by itself, so that its runtime can shut down.
    if (state_ == State::idle) has_ended(kFarewellMilliseconds);
    end();
    munmap(pulse_, sizeof(Pulse));
  }
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  const std::string& log_file() const { return log_file_; }
  int socket() const { return socket_.get(); }
  void hang_up() { socket_ = Descriptor(); }

  void give(const Order& order, double now) {
    if (state_ != State::idle || order.life != life_) return;
    state_ = State::busy;
    kernel_timeout_ = order.kernel_timeout;
    setup_timeout_ = order.setup_timeout;
    last_step_ = now;
    // `watch` will find it dead.
    if (!send_frame(socket(), Wire::pack(order))) kill(-id_, SIGKILL);
  }

  void watch(bool is_readable, double now, std::vector<Report>& reports) {
    if (state_ == State::retired) return;
    if (is_readable && !receive_some(socket(), buffer_))
      return replace(cause_of_death(end()), now, reports);
    while (const auto frame = take_frame(buffer_)) {
      Report report;
      Wire::unpack(*frame, report);
      failed_starts_ = 0;
      state_ = State::idle;
      if (report.kind == Report::Kind::retired) retire();
      pass_on(std::move(report), reports);
    }
    if (const uint64_t steps = pulse_->steps; std::exchange(steps_, steps) != steps)
      last_step_ = now;
    if (state_ != State::starting && state_ != State::busy) return;
    const double timeout = state_ == State::starting ? kStartTimeout
                           : pulse_->in_kernel       ? kernel_timeout_
                                                     : setup_timeout_;
    if (now - last_step_ <= timeout) return;
    end();
    replace(fmt::format("hung for {:.3g} s", timeout), now, reports);
  }

 private:
  enum class State : uint8_t { starting, idle, busy, retired };

  void start() {
    int ends[2] = {-1, -1};
    socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
    socket_ = Descriptor(ends[0], "connecting to a worker");
    const Descriptor far_end(ends[1], "connecting to a worker");
    const timeval patience = {kDeathMilliseconds / 1000, 0};
    setsockopt(socket(), SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    buffer_.clear();
    pulse_->candidate[0] = '\0';
    pulse_->in_kernel = false;
    state_ = State::starting;

    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    for (const int output : {STDOUT_FILENO, STDERR_FILENO})
      posix_spawn_file_actions_adddup2(&actions, log_.get(), output);
    posix_spawn_file_actions_adddup2(&actions, far_end.get(), kSocketDescriptor);
    posix_spawn_file_actions_adddup2(&actions, memory_.get(), kPulseDescriptor);
#if __GLIBC_PREREQ(2, 34)
    posix_spawn_file_actions_addclosefrom_np(&actions, kPulseDescriptor + 1);  // such as MPI's
#endif
    // A group of its own: Ctrl-C is not taken for a kernel's crash, and its children die with it.
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);

    Words environment = environment_with(post_.pinning.env);
    Words arguments = words_;
    if (arguments[0].starts_with("/proc/")) arguments[0] = program_invocation_name;  // for ps

    // The child inherits this thread's CPUs, before OpenMP counts them.
    const Cpus before = affinity_of(0);
    const bool is_placed =
        set_affinity(0, post_.pinning.cpus.empty() ? own_cpus() : post_.pinning.cpus);
    const int error = !is_placed
                          ? errno
                          : posix_spawn(&id_, words_[0].c_str(), &actions, &attributes,
                                        c_strings(arguments).data(), c_strings(environment).data());
    set_affinity(0, before);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    if (error != 0)
      throw Error(fmt::format("starting a worker on {}: {}", post_.label, std::strerror(error)));
  }

  // Leaves it unreaped, so that its number cannot go to another process.
  bool has_ended(int milliseconds) const {
    for (int waited = 0; id_ > 0 && waited <= milliseconds; ++waited) {
      siginfo_t info{};
      if (waitid(P_PID, id_, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid != 0)
        return true;
      usleep(1000);
    }
    return false;
  }

  // Its wait status.
  int end() {
    int status = SIGKILL;
    if (id_ > 0) kill(-id_, SIGKILL);
    if (has_ended(kDeathMilliseconds)) waitpid(id_, &status, 0);
    id_ = 0;
    hang_up();
    return status;
  }

  void retire() {
    has_ended(kFarewellMilliseconds);
    end();
    state_ = State::retired;
  }

  void pass_on(Report report, std::vector<Report>& reports) const {
    report.worker = number_;
    report.life = life_;
    reports.push_back(std::move(report));
  }

  void replace(const std::string& cause, double now, std::vector<Report>& reports) {
    Report report = {.kind = Report::Kind::died, .reason = cause};
    if (state_ == State::busy) {
      report.culprit.emplace(pulse_->candidate,
                             strnlen(pulse_->candidate, sizeof pulse_->candidate));
    }
    const std::string place = report.culprit.value_or("");
    dprintf(log_.get(), "the worker %s%s%s\n", cause.c_str(), place.empty() ? "" : " in ",
            place.c_str());
    ++life_;
    last_step_ = now;
    if (state_ == State::starting && ++failed_starts_ == kMostFailedStarts) {
      retire();
      report = {.kind = Report::Kind::retired,
                .reason = fmt::format("it {} as it started, {} times", cause, kMostFailedStarts)};
    } else {
      start();
    }
    pass_on(std::move(report), reports);
  }

  int number_;
  Words words_;
  Post post_;
  std::string log_file_;
  Descriptor memory_;
  Descriptor log_;
  Descriptor socket_;
  Pulse* pulse_ = nullptr;
  pid_t id_ = 0;
  State state_ = State::starting;
  int life_ = 0;
  int failed_starts_ = 0;
  std::string buffer_;
  uint64_t steps_ = 0;
  double last_step_ = 0;
  double kernel_timeout_ = 0;
  double setup_timeout_ = 0;
};

Crew::Crew(const Words& program, const std::vector<Post>& posts, const std::string& logs,
           const std::string& host) {
  for (size_t slash = 1; !posts.empty() && slash <= logs.size(); ++slash) {
    if (slash == logs.size() || logs[slash] == '/') mkdir(logs.substr(0, slash).c_str(), 0777);
  }
  for (const Post& post : posts) {
    constexpr size_t kLongestName = 200;
    std::string name = fmt::format("{}-{}", host, post.label).substr(0, kLongestName);
    std::ranges::replace_if(
        name, [](char letter) { return letter == '/' || letter == ':'; }, '-');
    processes_.push_back(std::make_unique<Process>(processes_.size(), program, post,
                                                   fmt::format("{}/{}.log", logs, name)));
  }
}

Crew::~Crew() {
  for (const auto& process : processes_) process->hang_up();
}

Words Crew::log_files() const {
  Words files;
  for (const auto& process : processes_) files.push_back(process->log_file());
  return files;
}

void Crew::give(const Order& order) { processes_.at(order.worker)->give(order, clock_.now()); }

std::vector<Report> Crew::wait(Seconds most) {
  std::vector<pollfd> sockets;
  sockets.reserve(processes_.size());
  for (const auto& process : processes_) sockets.push_back({process->socket(), POLLIN, 0});
  poll(sockets.data(), sockets.size(), static_cast<int>(most.count() * 1000));
  std::vector<Report> reports;
  for (size_t i = 0; i < sockets.size(); ++i)
    processes_[i]->watch(sockets[i].revents != 0, clock_.now(), reports);
  return reports;
}

}  // namespace narrowcast::workers
