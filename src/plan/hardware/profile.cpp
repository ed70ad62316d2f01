#include "plan/hardware/profile.h"

#include "base/checksum.h"
#include "base/parallel.h"
#include "base/system.h"
#include "io/atomic_folder.h"
#include "io/file.h"
#include "ops/kernel_choice.h"
#include "ops/optim/optimizer_state.h"

namespace headrace {
namespace {

// Raised whenever the kernels' speed or the meaning of a rate changes.
constexpr int kProbeVersion = 1;

using Figures = std::vector<double*>;

std::filesystem::path cache_file(const std::string& key) {
  const uint64_t name = checksum(fmt::format("{} {}", kProbeVersion, key));
  return cache_folder() / "profile" / (to_hex(name) + ".json");
}

bool read_cached(const std::string& key, const Figures& figures) {
  try {
    const auto values = read_json_object(cache_file(key)).at("figures").get<std::vector<double>>();
    const auto is_rate = [](double value) { return value > 1e-12 && value < 1e21; };
    if (values.size() != figures.size() || !std::ranges::all_of(values, is_rate)) return false;
    for (size_t i = 0; i < values.size(); ++i) *figures[i] = values[i];
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

// A machine without a cache is probed each time.
void write_cached(const std::string& key, const Figures& figures) {
  Json json = {{"of", key}};
  for (const double* figure : figures) json["figures"].push_back(*figure);
  try {
    create_directories(cache_file(key).parent_path());
    replace_file(cache_file(key), to_text(json, true) + "\n");
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace

Hardware describe_machine(const Device& device, const std::filesystem::path& scratch_folder) {
  Hardware hardware{.name = device.model()};
  hardware.device.memory_bytes = device.memory_bytes();
  hardware.device.reserved_bytes = device.reserved_bytes();
  hardware.device.is_gpu = !device.torch_device().is_cpu();
  hardware.device.runs_references = runs_references(device.torch_device());
  hardware.host.memory_bytes = resident_bytes() + available_ram_bytes();
  hardware.host.threads = thread_count();
  hardware.disk.bytes = volume_of(scratch_folder).free_bytes;
  return hardware;
}

void profile_machine(Device& device, const ProfileRequest& request, Hardware& hardware) {
  // `probe` sets the figures. The result of a large probe serves for a small one too.
  const auto obtain = [&](const std::string& key, ProbeSize size, const Figures& figures,
                          const std::function<void()>& probe) {
    const std::string own_key = size == ProbeSize::kLarge ? key : key + ", small";
    if (!request.afresh && (read_cached(key, figures) || read_cached(own_key, figures))) return;
    if (request.before_probe) request.before_probe();
    probe();
    write_cached(own_key, figures);
  };
  const std::string processor = fmt::format("{}, {} threads, {} kernels", processor_name(),
                                            thread_count(), name_of(kernels_in_use()));
  const std::string computer =
      device.torch_device().is_cpu()
          ? processor
          : device.model() + (runs_references(device.torch_device()) ? ", references" : "");
  for (const DType precision : request.precisions) {
    Rates& rates = precision == DType::kF32 ? hardware.device.fp32 : hardware.device.bf16;
    obtain(fmt::format("{}, {}", computer, name_of(precision)), request.size,
           {&rates.product_flops, &rates.attention_flops, &rates.values_per_second,
            &rates.call_seconds},
           [&] { rates = probe_rates(device, precision, request.size); });
  }
  obtain(processor + ", memory", request.size, {&hardware.host.bytes_per_second},
         [&] { hardware.host.bytes_per_second = probe_host_bytes_per_second(request.size); });
  Hardware::Disk& disk = hardware.disk;
  obtain(fmt::format("{}, disk {}", processor_name(), volume_of(request.scratch_folder).id),
         ProbeSize::kLarge,
         {&disk.read_bytes_per_second, &disk.write_bytes_per_second, &disk.latency_seconds,
          &disk.core_bytes_per_second},
         [&] {
           const int64_t bytes = disk.bytes;
           disk = probe_disk(request.scratch_folder);
           disk.bytes = bytes;
         });
  if (!device.shares_host_memory()) {
    obtain(fmt::format("{}, link to {}, {}", processor_name(), device.name(), device.model()),
           ProbeSize::kLarge, {&hardware.link.bytes_per_second},
           [&] { hardware.link = probe_link(device); });
  }
}

}  // namespace headrace
