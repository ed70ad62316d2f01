#pragma once

#include <string>
#include <vector>

#include "kernels/cpu/kernels.h"
#include "ops/operation.h"
#include "ops/tensor.h"

namespace headrace {

struct KernelChoice {
  const Kernels* kernels = nullptr;   // Null: the references.
  std::vector<std::string> warnings;  // One for each faster build that failed its check.
};

inline const char* name_of(const Kernels* kernels) {
  return kernels != nullptr ? kernels->name : "reference";
}

// The first of `candidates` that agrees with the references on a small input for every operation.
KernelChoice choose_kernels(const std::vector<const Kernels*>& candidates);

// The choice for this process, made at first use among the builds that the CPU supports. The
// environment variable HEADRACE_KERNELS narrows it to one build, or to "reference".
const KernelChoice& default_kernels();

// The build of this name, if it is among those and passes its check. Else the default.
const Kernels* kernels_named(const std::string& name);

// What this thread's operations on the CPU run.
const Kernels* kernels_in_use();

bool references_are_asked_for();
// Whether any operation runs its reference on that device, for this thread.
bool runs_references(c10::Device device);

// The kernels for an operation, or null if it is to run its reference. A kernel cannot tell whose
// memory a pointer is in, so this throws unless all tensors that are present share one device.
const Kernels* kernels_for(Operation operation, std::initializer_list<Tensor> tensors);

// Overrides the default on this thread, for as long as it lives.
class KernelScope {
 public:
  explicit KernelScope(const Kernels* kernels);
  ~KernelScope();
  KernelScope(const KernelScope&) = delete;
  KernelScope& operator=(const KernelScope&) = delete;

 private:
  std::optional<const Kernels*> outer_;
};

}  // namespace headrace
