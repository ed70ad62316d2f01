#pragma once

#include <dlfcn.h>

namespace headrace {

// The driver's NVML library, opened at run time, as no toolkit need be installed. Where it is
// missing, every call fails. Thread-safe.
class Nvml {
 public:
  Nvml() : is_open_(library_ != nullptr && call("nvmlInit_v2")) {}
  ~Nvml() {
    if (is_open_) call("nvmlShutdown");
  }
  Nvml(const Nvml&) = delete;
  Nvml& operator=(const Nvml&) = delete;

  // Returns whether it succeeded. The arguments must have the types that nvml.h gives them.
  template <class... Args>
  bool call(const char* name, Args... args) const {
    void* function = library_ != nullptr ? dlsym(library_, name) : nullptr;
    return function != nullptr && reinterpret_cast<int (*)(Args...)>(function)(args...) == 0;
  }

 private:
  // It stays loaded, as it may have threads of its own.
  void* library_ = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  bool is_open_;
};

}  // namespace headrace
