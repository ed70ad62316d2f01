#include "ops/open_device.h"

#include <ATen/Context.h>
#include <dlfcn.h>

#include <filesystem>
#include <regex>

#include "base/error.h"
#include "device/cuda_driver.h"
#include "device/simulated_device.h"
#include "ops/torch_device.h"

namespace headrace {
namespace {

std::filesystem::path torch_library(const char* name) {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(&at::globalContext), &info);
  return std::filesystem::path(info.dli_fname).replace_filename(name);
}

// A backend takes hundreds of megabytes of RAM, so it is loaded only for a device that needs it.
void load_backend(const char* name) {
  if (!exists(torch_library(name))) return;
  if (dlopen(torch_library(name).c_str(), RTLD_LAZY) != nullptr) return;
  refuse("torch's {} does not load: {}\n  Install torch again.", name, dlerror());
}

// NVIDIA's wheels look for these by name alone, and would find none, or another toolkit's. So
// `import torch` loads them first. Without NVRTC's builtins no kernel compiles at run time.
void preload_nvidia_wheels() {
  std::error_code absent;
  for (const std::filesystem::path& wheel :
       std::filesystem::directory_iterator(torch_library("../../nvidia"), absent)) {
    for (const std::filesystem::path& file :
         std::filesystem::directory_iterator(wheel / "lib", absent)) {
      for (const char* name :
           {"libcublasLt.so.", "libnvJitLink.so.", "libnvrtc.so.", "libnvrtc-builtins.so."}) {
        if (file.filename().string().starts_with(name)) dlopen(file.c_str(), RTLD_LAZY);
      }
    }
  }
}

std::unique_ptr<Device> open_nvidia(c10::DeviceIndex index) {
  const CudaCard card = find_cuda_card(index);
  if (!card.obstacle.empty()) refuse("{}", card.obstacle);
  preload_nvidia_wheels();
  load_backend("libtorch_cuda.so");
  if (!c10::impl::hasDeviceGuardImpl(c10::kCUDA)) {
    refuse("the installed torch was built without CUDA\n  Install its CUDA build, as pip does.");
  }
  const int64_t needed = at::Context::versionCUDART() / 1000;
  if (card.driver_version / 1000 < needed) {
    refuse(
        "the NVIDIA driver runs CUDA up to {}.{}, but the installed torch needs {}\n  Update the "
        "driver, or install torch's build for CUDA {}.",
        card.driver_version / 1000, card.driver_version % 1000 / 10, needed,
        card.driver_version / 1000);
  }
  return make_torch_device({c10::kCUDA, index}, card.model);
}

std::unique_ptr<Device> open_other(c10::Device where) {
  load_backend(where.is_cuda() ? "libtorch_hip.so" : "libtorch_xpu.so");
  const bool offered =
      c10::impl::hasDeviceGuardImpl(where.type()) && at::isAccelerator(where.type());
  const int count = offered ? c10::impl::getDeviceGuardImpl(where.type())->deviceCount() : 0;
  if (where.index() >= count) {
    refuse("the installed torch has {} such devices\n  Install its build for that device.", count);
  }
  return make_torch_device(where, where.is_cuda() ? "an AMD card" : where.str());
}

c10::Device parse_device(const std::string& name) {
  try {
    // torch would take cuda:256 for cuda:0.
    if (std::regex_match(name.substr(0, 40), std::regex("[a-z]+(:[0-9]{1,2})?"))) {
      const c10::Device where(name);
      return {where.type(), std::max<c10::DeviceIndex>(where.index(), 0)};
    }
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch)
  }
  refuse("there is no such device\n  Use auto, cpu, cuda or cuda:N.");
}

std::unique_ptr<Device> open_best() {
  std::unique_ptr<Device> cpu = make_cpu_device();
  if (!find_cuda_card(0).expected) return cpu;
  try {
    return open_nvidia(0);
  } catch (const Error& error) {
    cpu->warnings.push_back(
        fmt::format("the GPU cannot be used, so the CPU computes: {}", error.what()));
  }
  return cpu;
}

}  // namespace

std::unique_ptr<Device> open_device(const std::string& name) {
  const char* variable = std::getenv("HEADRACE_DEVICE");
  const bool from_variable = name == "auto" && variable != nullptr && *variable != '\0';
  const std::string wanted = from_variable ? variable : name;
  if (wanted == "auto") return open_best();
  if (wanted == "simulated") return std::make_unique<SimulatedDevice>(SimulatedDevice::Options{});
  try {
    const c10::Device where = parse_device(wanted);
    if (where.is_cpu()) return make_cpu_device();
    const bool nvidia = where.is_cuda() && !exists(torch_library("libtorch_hip.so"));
    return nvidia ? open_nvidia(where.index()) : open_other(where);
  } catch (const InputError& error) {
    refuse("{}{}: {}", from_variable ? "HEADRACE_DEVICE=" : "--device ", wanted, error.what());
  }
}

}  // namespace headrace
