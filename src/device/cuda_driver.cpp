#include "device/cuda_driver.h"

#include <dlfcn.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <vector>

#include "base/error.h"
#include "base/system.h"

namespace headrace {
namespace {

// The few constants of cuda.h that are needed.
constexpr int kSuccess = 0;
constexpr int kStubLibrary = 34;
constexpr int kNoDevice = 100;
constexpr int kNotFound = 500;
constexpr int kDriverMismatch = 803;
constexpr int kCapabilityMajor = 75;
constexpr int kCapabilityMinor = 76;
constexpr unsigned kPortable = 1;
constexpr unsigned kDeviceMap = 2;

constexpr int kLeastCapability = 80;

void* driver_library() {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  return library;
}

template <class... Args>
int call_driver(const char* name, Args... args) {
  void* function = driver_library() != nullptr ? dlsym(driver_library(), name) : nullptr;
  return function != nullptr ? reinterpret_cast<int (*)(Args...)>(function)(args...) : kNotFound;
}

std::string describe_result(int result) {
  const char* text = nullptr;
  call_driver("cuGetErrorString", result, &text);
  return fmt::format("{} (CUDA error {})", text != nullptr ? text : "unknown", result);
}

bool has_nvidia_display_controller() {
  std::error_code error;
  return std::ranges::any_of(std::filesystem::directory_iterator("/sys/bus/pci/devices", error),
                             [](const std::filesystem::path& device) {
                               return read_system_line(device / "vendor") == "0x10de" &&
                                      read_system_line(device / "class").starts_with("0x03");
                             });
}

CudaCard failed_start(int result) {
  const bool present = has_nvidia_display_controller();
  if (result == kNotFound || result == kStubLibrary) {
    return {.obstacle =
                "no NVIDIA driver was found (libcuda.so.1)\n  Install NVIDIA's driver. In a "
                "container, pass the GPU in, as with `docker run --gpus all`.",
            .expected = present};
  }
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
      visible != nullptr && result == kNoDevice) {
    return {.obstacle = fmt::format("CUDA_VISIBLE_DEVICES is \"{}\", which leaves no GPU\n  Unset "
                                    "it, or name one that `nvidia-smi -L` lists.",
                                    visible),
            .expected = false};
  }
  const char* fix =
      result == kDriverMismatch
          ? "The driver was updated while the old one is loaded. Reboot."
          : "Check that `nvidia-smi` works. If it does, reload the nvidia_uvm module.";
  return {.obstacle = fmt::format("the NVIDIA driver did not start: {}\n  {}",
                                  describe_result(result), fix),
          .expected = present || result != kNoDevice};
}

// Calls the driver with the context that torch uses for a card, whatever the thread has current.
template <class... Args>
int call_for_card(int index, const char* name, Args... args) {
  int device = 0;
  void* context = nullptr;
  int result = call_driver("cuDeviceGet", &device, index);
  if (result == kSuccess) result = call_driver("cuDevicePrimaryCtxRetain", &context, device);
  if (result != kSuccess) return result;
  result = call_driver("cuCtxPushCurrent_v2", context);
  if (result == kSuccess) {
    result = call_driver(name, args...);
    call_driver("cuCtxPopCurrent_v2", &context);
  }
  call_driver("cuDevicePrimaryCtxRelease_v2", device);
  return result;
}

// Ranges of a region that are page-locked for as long as this lives.
class PageLocks {
 public:
  PageLocks(int index, Region region) : index_(index), region_(std::move(region)) {}
  ~PageLocks() {
    for (void* start : starts_) call_for_card(index_, "cuMemHostUnregister", start);
  }
  PageLocks(const PageLocks&) = delete;
  PageLocks& operator=(const PageLocks&) = delete;

  // Returns the driver's result.
  int add(void* start, int64_t bytes, unsigned flags) {
    const int result =
        call_for_card(index_, "cuMemHostRegister_v2", start, static_cast<size_t>(bytes), flags);
    if (result == kSuccess) starts_.push_back(start);
    return result;
  }

 private:
  int index_;
  Region region_;
  std::vector<void*> starts_;
};

[[noreturn]] void refuse_page_lock(int result, int64_t bytes, int64_t locked_bytes = 0) {
  const std::optional<int64_t> limit = page_lock_limit_bytes();
  refuse("the driver refused to page-lock {} of RAM{}: {}\n  {}Give a smaller --ram.",
         format_size(bytes), locked_bytes > 0 ? ", after " + format_size(locked_bytes) : "",
         describe_result(result),
         limit && *limit < bytes
             ? fmt::format("`ulimit -l` allows {}: raise it, in Docker with `--ulimit "
                           "memlock=-1`. Or else: ",
                           format_size(*limit))
             : "");
}

}  // namespace

CudaCard find_cuda_card(int index) {
  int count = 0;
  int result = call_driver("cuInit", 0U);
  if (result == kSuccess) result = call_driver("cuDeviceGetCount", &count);
  if (result != kSuccess || count == 0) {
    return failed_start(result == kSuccess ? kNoDevice : result);
  }
  int device = 0;
  if (index >= count || call_driver("cuDeviceGet", &device, index) != kSuccess) {
    return {.obstacle = fmt::format("there is no GPU {}\n  The last one is --device cuda:{}.",
                                    index, count - 1)};
  }
  std::array<char, 256> name{};
  std::array<char, 32> bus{};
  int major = 0;
  int minor = 0;
  CudaCard card;
  call_driver("cuDeviceGetName", name.data(), static_cast<int>(name.size()) - 1, device);
  call_driver("cuDeviceGetPCIBusId", bus.data(), static_cast<int>(bus.size()) - 1, device);
  call_driver("cuDeviceGetAttribute", &major, kCapabilityMajor, device);
  call_driver("cuDeviceGetAttribute", &minor, kCapabilityMinor, device);
  call_driver("cuDriverGetVersion", &card.driver_version);
  card.model = name.data();
  card.pci_bus_id = bus.data();
  card.capability = 10 * major + minor;
  if (card.capability < kLeastCapability) {
    card.obstacle = fmt::format(
        "the {} has compute capability {}.{}, and so no bf16\n  It takes 8.0 or more: an A100, an "
        "RTX 30 series card, or a newer one.",
        card.model, major, minor);
  }
  return card;
}

// torch's own page-locked allocator rounds sizes up to a power of two.
Region claim_page_locked_memory(int index, int64_t bytes) {
  const Region region = claim_host_memory(bytes);
  if (!region) return nullptr;
  const auto locks = std::make_shared<PageLocks>(index, region);
  int result = locks->add(region.get(), bytes, kPortable);
  if (result == kSuccess) return {locks, region.get()};
  if (bytes <= kLockedPieceBytes) refuse_page_lock(result, bytes);
  for (int64_t at = 0, piece = 0; at < bytes; at += piece) {
    piece = std::min(bytes - at, bytes_to_end_of_piece(region.get() + at));
    result = locks->add(region.get() + at, piece, kPortable);
    if (result != kSuccess) refuse_page_lock(result, bytes, at);
  }
  return {locks, region.get()};
}

Region map_for_card(int index, const Region& host, int64_t bytes) {
  const auto locks = std::make_shared<PageLocks>(index, host);
  int result = locks->add(host.get(), bytes, kPortable | kDeviceMap);
  if (result != kSuccess) refuse_page_lock(result, bytes);
  std::byte* address = nullptr;
  result = call_for_card(index, "cuMemHostGetDevicePointer_v2", &address,
                         static_cast<void*>(host.get()), 0U);
  if (result != kSuccess) fail("GPU {} cannot read RAM: {}", index, describe_result(result));
  return {locks, address};
}

std::optional<int64_t> page_lock_limit_bytes() {
  rlimit limit{};
  if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return {};
  return static_cast<int64_t>(limit.rlim_cur);
}

}  // namespace headrace
