#include "plan/hardware/doctor.h"

#include <sys/sysmacros.h>

#include "base/error.h"
#include "base/parallel.h"
#include "base/system.h"
#include "device/cuda_driver.h"
#include "device/gpu_health.h"
#include "io/disk_backend.h"
#include "io/file.h"
#include "ops/kernel_choice.h"
#include "ops/selfcheck/gpu_kernels.h"
#include "plan/hardware/profile.h"

namespace headrace {
namespace {

class Findings {
 public:
  void add_if(bool holds, const char* rate, const std::string& cause, const std::string& remedy) {
    if (holds) json.push_back({{"rate", rate}, {"cause", cause}, {"remedy", remedy}});
  }

  // From a message whose second line is its remedy.
  void add(const char* rate, const std::string& message) {
    const size_t end = message.find("\n  ");
    add_if(true, rate, message.substr(0, end),
           end != std::string::npos ? message.substr(end + 3) : "Report it, with this output.");
  }

  Json json = Json::array();
};

// The share of their time that our threads get to run, when each has work.
double processor_share() {
  const double start_seconds = now_seconds();
  const double used_seconds = process_usage().processor_seconds;
  probe_peak_flops(DType::kF32);
  return (process_usage().processor_seconds - used_seconds) / (now_seconds() - start_seconds) /
         thread_count();
}

void examine_processor(const Hardware& hardware, double peak_flops, Findings& findings) {
  const int threads = thread_count();
  const int usable = usable_cores();
  findings.add_if(usable < allowed_cores(), "compute",
                  fmt::format("a CPU quota allows {} of the {} cores", usable, allowed_cores()),
                  "Raise the container's CPU limit.");
  findings.add_if(threads != usable, "compute",
                  fmt::format("{} threads run on {} cores", threads, usable),
                  "Leave out --threads.");
  const double share = processor_share();
  findings.add_if(threads <= usable && share < 0.85, "compute",
                  fmt::format("other processes take {:.0f}% of the cores' time", 100 * (1 - share)),
                  "Stop them, and run this again to renew the profile.");
  const Kernels* best = cpu::supported_kernels().front();
  findings.add_if(kernels_in_use() != best, "compute",
                  fmt::format("the {} kernels run, though this CPU has {}",
                              name_of(kernels_in_use()), best->name),
                  "Unset HEADRACE_KERNELS, or report the kernel that failed its check.");
  const double reached = hardware.device.bf16.product_flops / peak_flops;
  findings.add_if(kernels_in_use() == best && share >= 0.85 && reached < 0.6, "compute",
                  fmt::format("products reach {:.0f}% of the cores' peak", 100 * reached),
                  "Look for thermal limits, or for threads that span several sockets.");
  const std::string cpu = "/sys/devices/system/cpu/cpu0/cpufreq/";
  findings.add_if(
      read_system_line(cpu + "scaling_governor") == "powersave" &&
          !read_system_line(cpu + "energy_performance_preference").ends_with("performance"),
      "compute", "the cores are set to save power", "Run `cpupower frequency-set -g performance`.");
  findings.add_if(
      read_system_line("/sys/kernel/mm/transparent_hugepage/enabled").ends_with("[never]"),
      "memory", "huge pages are switched off",
      "Write madvise to /sys/kernel/mm/transparent_hugepage/enabled.");
}

void examine_disk(const Hardware::Disk& disk, const std::filesystem::path& folder,
                  Findings& findings) {
  constexpr double kSataBytesPerSecond = 7e8;
  findings.add_if(
      !make_uring_backend(), "disk", "io_uring is refused, so threads do the transfers",
      "Allow it in the container's seccomp profile, or with kernel.io_uring_disabled=0.");
  findings.add_if(!File::scratch(folder, File::Caching::kDirect).is_direct(), "disk",
                  "the file system has no direct I/O, so transfers pass through the page cache",
                  "Name a folder on ext4 or XFS with --disk.");
  const uint64_t id = volume_of(folder).id;
  const std::string drive = fmt::format("/sys/dev/block/{}:{}/", major(id), minor(id));
  // Virtual drives claim to rotate too, but answer faster than a head can move.
  const bool rotates =
      disk.latency_seconds > 2e-3 && (read_system_line(drive + "queue/rotational") == "1" ||
                                      read_system_line(drive + "../queue/rotational") == "1");
  const double slower = std::min(disk.read_bytes_per_second, disk.write_bytes_per_second);
  findings.add_if(slower < kSataBytesPerSecond, "disk",
                  rotates ? "this looks like a hard disk"
                          : "the rates are those of a SATA, network or throttled drive",
                  "An NVMe drive is several times faster. Name a folder on one with --disk.");
}

// Returns the device's entry, after it has tried what a run would ask of the driver.
Json examine_gpu(Device& device, Findings& findings) {
  Json json = {{"name", device.name()},
               {"model", device.model()},
               {"usable", true},
               {"memory_bytes", device.memory_bytes()},
               {"reserved_bytes", device.reserved_bytes()}};
  if (!is_nvidia(device.torch_device())) return json;
  const std::optional<int64_t> limit = page_lock_limit_bytes();
  json["page_lock_limit_bytes"] = limit ? Json(*limit) : Json();
  int64_t bytes = std::min(kGiB, available_ram_bytes() / 4);
  try {
    device.allocate_host(bytes);
  } catch (const InputError& error) {
    findings.add("link", error.what());
    bytes = 0;
  }
  json["page_locked_bytes"] = bytes;
  return json;
}

Json kernels_json(const Device& device) {
  Json json = Json::array();
  const Kernels* used = kernels_in_use();
  for (const KernelStatus& status :
       check_kernels(used != nullptr ? *used : *cpu::supported_kernels().front(), {})) {
    const char* verdict = used != nullptr ? "ok" : "unused";
    json.push_back({{"name", status.operation},
                    {"device", "cpu"},
                    {"build", name_of(used)},
                    {"status", status.mismatch.empty() ? verdict : "mismatch"}});
  }
  const c10::Device where = device.torch_device();
  if (where.is_cpu()) return json;
  for (const KernelStatus& status : gpu_kernels(where).statuses) {
    json.push_back({{"name", status.operation},
                    {"device", device.name()},
                    {"build", c10::DeviceTypeName(where.type(), /*lower_case=*/true)},
                    {"status", status.status}});
  }
  return json;
}

}  // namespace

Json examine_machine(Device& device, const std::filesystem::path& scratch_folder) {
  Hardware hardware = describe_machine(device, scratch_folder);
  try {
    profile_machine(device, {scratch_folder, {DType::kBF16, DType::kF32}, ProbeSize::kLarge, true},
                    hardware);
  } catch (const InputError&) {
    // The link comes last, and examine_gpu reports a refused page-lock.
    hardware.origin = "probed, but for the link";
  }
  const double peak_flops = probe_peak_flops(DType::kBF16);
  Findings findings;
  examine_processor(hardware, peak_flops, findings);
  for (const std::string& warning : default_kernels().warnings) findings.add("compute", warning);
  for (const std::string& warning : device.warnings) findings.add("gpu", warning);
  examine_disk(hardware.disk, scratch_folder, findings);

  Json devices = {{{"name", "cpu"},
                   {"model", processor_name()},
                   {"usable", true},
                   {"threads", thread_count()},
                   {"peak_flops", peak_flops}}};
  if (!device.shares_host_memory()) devices.push_back(examine_gpu(device, findings));
  constexpr double kSlowLinkBytesPerSecond = 9e9;
  findings.add_if(
      hardware.device.is_gpu && hardware.link.bytes_per_second < kSlowLinkBytesPerSecond, "link",
      "the link is slower than 16 lanes of PCIe 3.0",
      "Put the card in a slot with 16 lanes. `nvidia-smi -q` shows its link's width.");
  GpuHealth health;
  for (const GpuHealth::Gpu& gpu : health.gpus()) {
    if (!hardware.device.is_gpu) {
      devices.push_back(
          {{"name", fmt::format("gpu {}", gpu.index)}, {"model", gpu.name}, {"usable", false}});
    }
    findings.add_if(gpu.uncorrected_errors > 0, "gpu",
                    fmt::format("GPU {} has had {} uncorrected ECC errors since its driver loaded",
                                gpu.index, gpu.uncorrected_errors),
                    "Reset it, and replace it if they return.");
  }
  return {{"devices", devices},
          {"kernels", kernels_json(device)},
          {"hardware", to_json(hardware)},
          {"scratch", scratch_folder.string()},
          {"findings", findings.json}};
}

}  // namespace headrace
