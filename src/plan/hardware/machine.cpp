#include "plan/hardware/machine.h"

#include <malloc.h>
#include <unistd.h>

#include "base/limits.h"
#include "base/system.h"
#include "io/file.h"
#include "plan/hardware/ram_check.h"

namespace headrace {
namespace {

int64_t vram_budget(const MachineOptions& options, const Hardware& hardware, Remarks& remarks) {
  const int64_t room = hardware.device.memory_bytes;
  const int64_t wanted = options.vram_bytes.value_or(room / 10 * 9);
  if (hardware.shares_memory()) {
    if (options.vram_bytes) remarks.notes.emplace_back("--vram does nothing, as the CPU computes");
    return 0;
  }
  if (wanted <= room) return wanted;
  const std::string excess =
      fmt::format("--vram is more than the {} that the device can give", format_size(room));
  if (remarks.is_dry_run) {
    remarks.fall_short(excess);
    return wanted;
  }
  remarks.notes.push_back(excess);
  return room / 100 * 99;
}

}  // namespace

Budgets choose_budgets(const MachineOptions& options, const Hardware& hardware, int64_t file_bytes,
                       Remarks& remarks, int32_t processes) {
  malloc_trim(0);
  const int64_t baseline = resident_bytes() + options.reserved_ram_bytes;
  const int64_t room =
      (hardware.host.memory_bytes + options.reserved_ram_bytes - file_bytes - baseline) / processes;
  int64_t ram_bytes = options.ram_bytes.value_or(baseline + room / 8 * 7);
  if (ram_bytes > baseline + room && remarks.is_dry_run) {
    remarks.fall_short(fmt::format("--ram is more than the {} that the machine can give",
                                   format_size(std::max<int64_t>(baseline + room, 0))));
  } else {
    // A cap above what the machine has cannot make room.
    if (const Headroom headroom = tightest_headroom(); ram_bytes - baseline > headroom.bytes) {
      remarks.notes.push_back(fmt::format("--ram is more than the {} that {} leaves",
                                          format_size(std::max<int64_t>(baseline + room, 0)),
                                          headroom.limit));
    }
    ram_bytes = std::min(ram_bytes, baseline + room);
  }
  return {std::max<int64_t>(ram_bytes, 0), vram_budget(options, hardware, remarks), 0, baseline};
}

int64_t advised_mib(int64_t bytes) { return ceil_div(bytes, kMiB) + 4; }

void check_memory(int64_t least_ram_bytes, int64_t least_vram_bytes, const Budgets& budgets) {
  if (least_vram_bytes > budgets.vram_bytes) {
    refuse(
        "{} of device memory is too little for this run\n  The smallest budget that works is "
        "--vram {}MiB.",
        format_size(budgets.vram_bytes), advised_mib(least_vram_bytes));
  }
  if (least_ram_bytes > budgets.ram_bytes) refuse_ram(least_ram_bytes, budgets.ram_bytes);
}

std::filesystem::path stand_in_for_scratch(const std::filesystem::path& usual,
                                           const std::optional<std::filesystem::path>& wanted) {
  std::filesystem::path folder = absolute(choose_scratch(usual.empty() ? "." : usual, wanted));
  std::error_code ignored;
  while (!exists(folder, ignored) && folder.has_relative_path()) folder = folder.parent_path();
  if (wanted || access(folder.c_str(), W_OK) == 0) return folder.lexically_normal();
  create_directories(cache_folder(), ignored);
  return cache_folder();
}

Json to_json(const Budgets& budgets, const Hardware& hardware, const Remarks& remarks) {
  return {{"ram_limit_bytes", budgets.ram_bytes},
          {"vram_limit_bytes", budgets.vram_bytes},
          {"hardware", {{"name", hardware.name}, {"origin", hardware.origin}}},
          {"fits", remarks.fits},
          {"notes", remarks.notes},
          {"warnings", remarks.warnings}};
}

}  // namespace headrace
