// What the coordinator, the ranks and the workers of `tune` tell each other. All of them are one
// release on one kind of processor, which `tune` checks, so the bytes have no version.
#pragma once

#include <cstring>
#include <map>

#include "narrowcast/error.h"
#include "tuning/contents.h"

namespace narrowcast::workers {

struct Order {
  enum class Kind : uint8_t { tune, still_here, stop };
  Kind kind = Kind::tune;
  int worker = 0;  // within its rank
  int life = 0;    // an order for a process that has died since is dropped
  std::vector<tuning::ExactProblem> calls = {};  // of one bucket
  std::optional<tuning::Outcome> earlier = {};
  std::map<std::string, std::string> barred = {};
  double race_seconds = 0;
  double kernel_timeout = 0;  // for one step of one candidate
  double setup_timeout = 0;   // for the work before the first step
};

struct Report {
  enum class Kind : uint8_t {
    ready,    // with its setup
    done,     // with records
    skipped,  // the device has no memory or no kernel for the problem
    failed,   // no kernel is right
    died,     // and is being started again
    retired,  // for good
    still_here,
  };
  Kind kind = Kind::ready;
  int worker = 0;
  int life = 0;
  tuning::Setup setup = {};
  std::vector<tuning::Record> records = {};
  std::string reason = {};
  // Of a death at work: the candidate that was running, or empty between candidates.
  std::optional<std::string> culprit = {};
};

// Writes or reads values, so that each struct lists its fields once.
class Wire {
 public:
  template <class... Values>
  static std::string pack(Values... values) {
    Wire wire(false, "");
    wire(values...);
    return std::move(wire.bytes_);
  }
  template <class... Values>
  static void unpack(std::string bytes, Values&... values) {
    Wire(true, std::move(bytes))(values...);
  }

 private:
  Wire(bool reads, std::string bytes) : reads_(reads), bytes_(std::move(bytes)) {}

  template <class... Values>
  void operator()(Values&... values) {
    (move(values), ...);
  }

  void copy(void* place, size_t count) {
    if (!reads_) {
      bytes_.append(static_cast<const char*>(place), count);
      return;
    }
    std::memcpy(place, &bytes_[position_], within_message(count));
    position_ += count;
  }
  size_t within_message(size_t count) const {
    if (reads_ && count > bytes_.size() - position_) throw Error("tune: a message is damaged");
    return count;
  }
  size_t length(size_t count) {
    move(count);
    return within_message(count);
  }

  template <class Number>
  std::enable_if_t<std::is_scalar_v<Number>> move(Number& number) {
    copy(&number, sizeof number);
  }
  void move(std::string& text) {
    text.resize(length(text.size()));
    copy(text.data(), text.size());
  }
  template <class Item>
  void move(std::vector<Item>& items) {
    items.resize(length(items.size()));
    for (Item& item : items) move(item);
  }
  template <class Value>
  void move(std::optional<Value>& value) {
    bool is_present = value.has_value();
    move(is_present);
    if (is_present) move(value ? *value : value.emplace());
  }
  void move(std::pair<std::string, std::string>& v) { (*this)(v.first, v.second); }
  void move(std::map<std::string, std::string>& map) {
    std::vector<std::pair<std::string, std::string>> pairs(map.begin(), map.end());
    move(pairs);
    map.insert(pairs.begin(), pairs.end());
  }

  void move(tuning::Key& v) { (*this)(v.op, v.problem, v.restriction); }
  void move(tuning::Setup& v) { (*this)(v.device, v.parallelism, v.providers); }
  void move(tuning::Result& v) {
    (*this)(v.provider, v.version, v.kernel, v.status, v.seconds, v.reason);
  }
  void move(tuning::Outcome& v) { (*this)(v.results, v.winner, v.complete); }
  void move(tuning::Record& v) { (*this)(v.key, v.setup, v.shape, v.tuned_at, v.outcome); }
  void move(tuning::ExactProblem& v) { (*this)(v.key, v.shape, v.tensors, v.parameters); }
  void move(Order& v) {
    (*this)(v.kind, v.worker, v.life, v.calls, v.earlier, v.barred, v.race_seconds,
            v.kernel_timeout, v.setup_timeout);
  }
  void move(Report& v) {
    (*this)(v.kind, v.worker, v.life, v.setup, v.records, v.reason, v.culprit);
  }

  bool reads_;
  std::string bytes_;
  size_t position_ = 0;
};

}  // namespace narrowcast::workers
