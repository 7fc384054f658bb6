// Opens a library in a process that may hold other copies of it, as PyTorch does.
#pragma once

#include <string>

namespace narrowcast::library {

// Functions are looked up in this file alone: a linked call would go to whichever copy came first.
// The file is never closed.
class SharedObject {
 public:
  // Takes `path`, or else a file of that name on the system's search path. `witness` is a symbol
  // that the library both exports and uses. Throws if another copy would capture such references,
  // or if the library's threads are not those of our OpenMP runtime.
  SharedObject(const std::string& path, const char* witness);

  // Throws if another copy has captured any of the library's symbols with `part` in their names.
  void require_own_symbols(const char* part) const;

  void* find(const char* name) const;

 private:
  void require_own(const char* name) const;

  std::string file_;
  void* handle_;
};

}  // namespace narrowcast::library

// A pointer to `function`, of the type that the library's header declares.
#define NC_FIND(object, function) reinterpret_cast<decltype(&::function)>((object).find(#function))
