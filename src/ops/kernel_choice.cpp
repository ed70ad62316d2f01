#include "ops/kernel_choice.h"

#include <cstdlib>

#include "base/error.h"
#include "ops/selfcheck/gpu_kernels.h"

namespace headrace {
namespace {

thread_local std::optional<const Kernels*> scoped_kernels;

std::vector<const Kernels*> allowed_kernels() {
  const char* variable = std::getenv("HEADRACE_KERNELS");
  const std::string wanted = variable != nullptr ? variable : "";
  if (wanted.empty()) return cpu::supported_kernels();
  if (wanted == "reference") return {};
  std::string names;
  for (const Kernels* kernels : cpu::supported_kernels()) {
    if (wanted == kernels->name) return {kernels};
    names += fmt::format("{}, ", kernels->name);
  }
  refuse("HEADRACE_KERNELS is \"{}\"\n  This CPU runs: {}reference.", wanted, names);
}

}  // namespace

KernelChoice choose_kernels(const std::vector<const Kernels*>& candidates) {
  KernelChoice choice;
  for (const Kernels* kernels : candidates) {
    const std::string mismatch = find_kernel_mismatch(*kernels, {});
    if (mismatch.empty()) {
      choice.kernels = kernels;
      break;
    }
    choice.warnings.push_back(
        fmt::format("the {} kernels are not used, because {}", kernels->name, mismatch));
  }
  return choice;
}

const KernelChoice& default_kernels() {
  static const KernelChoice choice = choose_kernels(allowed_kernels());
  return choice;
}

const Kernels* kernels_named(const std::string& name) {
  const Kernels* usual = default_kernels().kernels;
  for (const Kernels* kernels : allowed_kernels()) {
    if (kernels == usual || name != kernels->name) continue;
    if (find_kernel_mismatch(*kernels, {}).empty()) return kernels;
  }
  return usual;
}

const Kernels* kernels_in_use() {
  return scoped_kernels ? *scoped_kernels : default_kernels().kernels;
}

bool references_are_asked_for() { return allowed_kernels().empty(); }

bool runs_references(c10::Device device) {
  return device.is_cpu() ? kernels_in_use() == nullptr : !gpu_kernels(device).tuned.all();
}

const Kernels* kernels_for(Operation operation, std::initializer_list<Tensor> tensors) {
  const c10::Device device = tensors.begin()->device();
  for (const Tensor& tensor : tensors) {
    HEADRACE_CHECK(!tensor.defined() || tensor.device() == device,
                   "{}: expected every tensor on {}, got one on {}", name_of(operation),
                   device.str(), tensor.device().str());
  }
  return device.is_cpu() ? kernels_in_use() : gpu_kernels_for(device, operation);
}

KernelScope::KernelScope(const Kernels* kernels) : outer_(std::exchange(scoped_kernels, kernels)) {}

KernelScope::~KernelScope() { scoped_kernels = outer_; }

}  // namespace headrace
