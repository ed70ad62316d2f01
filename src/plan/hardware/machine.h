#pragma once

#include <filesystem>
#include <functional>

#include "io/disk_backend.h"
#include "io/file.h"
#include "plan/hardware/hardware.h"
#include "plan/job.h"

// From what the user allows to the budgets of a plan, for training and inference alike.
namespace headrace {

// Values are taken as valid. What is absent is chosen by the engine.
struct MachineOptions {
  std::filesystem::path model;
  std::optional<WeightFormat> weights;  // By default, as its files have them.
  std::string device = "auto";
  std::optional<int> threads;
  std::optional<int64_t> ram_bytes;
  int64_t reserved_ram_bytes = 0;  // Of that, what another process holds on this one's behalf.
  std::optional<int64_t> vram_bytes;
  std::optional<int64_t> disk_bytes;
  std::optional<std::filesystem::path> disk;
  std::optional<std::filesystem::path> trace;
  DiskFactory make_disk = make_disk_backend;  // Tests put their faults here.
};

// What a plan has to tell the user.
struct Remarks {
  // A dry run may ask about more than the machine has, and then gets a warning for a refusal.
  bool is_dry_run = false;
  bool fits = true;
  std::vector<std::string> notes;
  std::vector<std::string> warnings;

  void fall_short(std::string cause) {
    fits = false;
    warnings.push_back(std::move(cause));
  }
};

// All but the disk's. `file_bytes` is what files on a tmpfs will take of the RAM. So many
// `processes` share the machine.
Budgets choose_budgets(const MachineOptions& options, const Hardware& hardware, int64_t file_bytes,
                       Remarks& remarks, int32_t processes = 1);

// Throws InputError, naming the smallest budget that works, unless these sizes fit.
void check_memory(int64_t least_ram_bytes, int64_t least_vram_bytes, const Budgets& budgets);

// A size to advise, in MiB. The process's size at start varies a little, and advice must work next
// time too.
int64_t advised_mib(int64_t bytes);

// For a dry run, which makes no folder: one that exists, on the disk that choose_scratch takes.
std::filesystem::path stand_in_for_scratch(const std::filesystem::path& usual,
                                           const std::optional<std::filesystem::path>& wanted);

// The limits, the hardware and the remarks, as `plan --json` prints them.
Json to_json(const Budgets& budgets, const Hardware& hardware, const Remarks& remarks);

}  // namespace headrace
