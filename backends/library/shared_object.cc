#include "library/shared_object.h"

#include <dlfcn.h>
#include <link.h>
#include <omp.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <span>
#include <stdexcept>
#include <vector>

#include "library/threads.h"

namespace narrowcast::library {
namespace {

// What the loader binds a reference to before it looks in the referring library.
void* global_symbol(const char* name) {
  static void* const program = dlopen(nullptr, RTLD_NOW);
  return dlsym(program, name);
}

std::string file_of(void* symbol) {
  Dl_info info{};
  if (dladdr(symbol, &info) == 0 || info.dli_fname == nullptr) return "another file";
  const std::string path = info.dli_fname;
  return path.substr(path.rfind('/') + 1);
}

// The symbols that a loaded file both defines and leaves for the loader to bind.
std::vector<const char*> own_references(void* handle) {
  link_map* file = nullptr;
  if (dlinfo(handle, RTLD_DI_LINKMAP, &file) != 0) throw std::runtime_error(dlerror());
  std::map<int64_t, uintptr_t> entries;
  for (const ElfW(Dyn)* entry = file->l_ld; entry->d_tag != DT_NULL; ++entry) {
    entries[entry->d_tag] = entry->d_un.d_val;
  }
  const auto address_of = [&](int64_t tag) {
    // Some loaders leave these relative to the file.
    const uintptr_t address = entries[tag] + (entries[tag] < file->l_addr ? file->l_addr : 0);
    return reinterpret_cast<const void*>(address);  // NOLINT(performance-no-int-to-ptr)
  };
  const auto* symbols = static_cast<const Elf64_Sym*>(address_of(DT_SYMTAB));
  const auto* names = static_cast<const char*>(address_of(DT_STRTAB));
  std::vector<const char*> found;
  for (const auto& [table, bytes] : {std::pair(DT_RELA, DT_RELASZ), {DT_JMPREL, DT_PLTRELSZ}}) {
    for (const Elf64_Rela& relocation : std::span(static_cast<const Elf64_Rela*>(address_of(table)),
                                                  entries[bytes] / sizeof(Elf64_Rela))) {
      const Elf64_Sym& symbol = symbols[ELF64_R_SYM(relocation.r_info)];
      if (symbol.st_shndx != SHN_UNDEF) found.push_back(names + symbol.st_name);
    }
  }
  return found;
}

}  // namespace

SharedObject::SharedObject(const std::string& path, const char* witness)
    : file_(access(path.c_str(), F_OK) == 0 ? path : path.substr(path.rfind('/') + 1)),
      handle_(dlopen(file_.c_str(), RTLD_NOW | RTLD_NOLOAD)) {
  // This comes before loading, since the library's constructors would run on the other copy's
  // state. RTLD_DEEPBIND is no cure: it also parts the library from a replaced malloc.
  require_own(witness);
  // Binding now keeps out the copies that come later. The constructors may set the thread count.
  const ThreadCount kept(omp_get_max_threads());
  handle_ = dlopen(file_.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle_ == nullptr) throw std::runtime_error(dlerror());

  constexpr const char* kOpenMp = "omp_get_max_threads";
  void* runtime = global_symbol(kOpenMp);
  if (runtime == nullptr) runtime = dlsym(handle_, kOpenMp);
  if (runtime != nullptr && runtime != reinterpret_cast<void*>(&omp_get_max_threads)) {
    throw std::runtime_error(file_ + " takes its threads from " + file_of(runtime) +
                             "; it must share narrowcast's OpenMP runtime");
  }
}

void SharedObject::require_own(const char* name) const {
  void* first = global_symbol(name);
  if (first == nullptr || (handle_ != nullptr && dlsym(handle_, name) == first)) return;
  throw std::runtime_error(file_of(first) + " exports another copy to the whole process, and " +
                           file_ + " would bind to its " + name);
}

void SharedObject::require_own_symbols(const char* part) const {
  for (const char* name : own_references(handle_)) {
    if (std::strstr(name, part) != nullptr) require_own(name);
  }
}

void* SharedObject::find(const char* name) const {
  void* symbol = dlsym(handle_, name);
  if (symbol == nullptr) throw std::runtime_error(file_ + " has no " + name);
  return symbol;
}

}  // namespace narrowcast::library
