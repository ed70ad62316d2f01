#include "base/limits.h"

#include <malloc.h>
#include <pthread.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <string>
#include <vector>

#include "base/sizes.h"
#include "base/system_files.h"

namespace headrace {
namespace {

struct MemoryFiles {
  const char* controller;  // Empty for cgroup v2.
  const char* limit;
  const char* usage;
  const char* stat_prefix;
  std::string_view name;
};

// Past memory.high a process is not killed, but slowed to a crawl.
constexpr std::array kMemoryFiles{
    MemoryFiles{"", "memory.max", "memory.current", "", "the cgroup's memory.max"},
    MemoryFiles{"", "memory.high", "memory.current", "", "the cgroup's memory.high"},
    MemoryFiles{"memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_",
                "the cgroup's memory.limit_in_bytes"}};

struct MappingLimit {
  int resource;
  const char* usage_key;
  std::string_view name;
};

constexpr std::array kMappingLimits{MappingLimit{RLIMIT_AS, "VmSize:", "`ulimit -v`"},
                                    MappingLimit{RLIMIT_DATA, "VmData:", "`ulimit -d`"}};

// The threads of the disk, checkpoints, the pool and the front start after the plan is made.
constexpr int64_t kLaterThreads = 16;
// Libraries that load later, and what allocators map ahead of its use.
constexpr int64_t kLaterMappingBytes = 64 * kMiB;

std::vector<std::filesystem::path> cgroup_folders(const std::filesystem::path& root,
                                                  const std::string& controller) {
  std::vector<std::filesystem::path> folders{root / "sys/fs/cgroup" / controller};
  std::ifstream file(root / "proc/self/cgroup");
  // A line is ID:CONTROLLERS:PATH, and v1 may mount several controllers as one: "cpu,cpuacct".
  for (std::string id, controllers, path; std::getline(file, id, ':') &&
                                          std::getline(file, controllers, ':') &&
                                          std::getline(file, path);) {
    if (("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
    for (const std::filesystem::path& part : std::filesystem::path(path).relative_path()) {
      folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

int64_t cores_of_quota(int64_t quota, int64_t period) {
  return quota > 0 && period > 0 ? ceil_div(quota, period) : INT64_MAX;
}

int64_t rlimit_bytes(int resource) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0) return INT64_MAX;
  return static_cast<int64_t>(std::min<rlim_t>(limit.rlim_cur, INT64_MAX));
}

int64_t thread_stack_bytes() {
  pthread_attr_t attributes;
  size_t bytes = 0;
  pthread_attr_init(&attributes);
  pthread_attr_getstacksize(&attributes, &bytes);
  pthread_attr_destroy(&attributes);
  return static_cast<int64_t>(bytes);
}

// malloc reserves 64 MiB of address space for each thread that gets an arena of its own.
[[maybe_unused]] const bool kSharesOneArena =
    rlimit_bytes(RLIMIT_AS) != INT64_MAX && mallopt(M_ARENA_MAX, 1) == 1;

}  // namespace

Headroom cgroup_headroom(const std::filesystem::path& root) {
  Headroom least;
  for (const MemoryFiles& files : kMemoryFiles) {
    for (const std::filesystem::path& folder : cgroup_folders(root, files.controller)) {
      const std::optional<int64_t> limit = read_system_number(folder / files.limit);
      if (!limit) continue;
      // The page cache counts as used, but gives way.
      int64_t used = read_system_number(folder / files.usage).value_or(0);
      for (const char* cache : {"active_file", "inactive_file"}) {
        const std::string key = std::string(files.stat_prefix) + cache;
        used -= read_system_number(folder / "memory.stat", key).value_or(0);
      }
      const int64_t bytes = std::max<int64_t>(*limit - std::max<int64_t>(used, 0), 0);
      if (bytes < least.bytes) least = {bytes, files.name};
    }
  }
  return least;
}

int64_t cgroup_cores(const std::filesystem::path& root) {
  int64_t cores = INT64_MAX;
  for (const std::filesystem::path& folder : cgroup_folders(root, "")) {
    int64_t quota = 0;
    int64_t period = 0;
    std::ifstream(folder / "cpu.max") >> quota >> period;
    cores = std::min(cores, cores_of_quota(quota, period));
  }
  for (const std::filesystem::path& folder : cgroup_folders(root, "cpu")) {
    const int64_t quota = read_system_number(folder / "cpu.cfs_quota_us").value_or(0);
    const int64_t period = read_system_number(folder / "cpu.cfs_period_us").value_or(0);
    cores = std::min(cores, cores_of_quota(quota, period));
  }
  return cores;
}

Headroom rlimit_headroom() {
  Headroom least;
  for (const MappingLimit& each : kMappingLimits) {
    const int64_t limit = rlimit_bytes(each.resource);
    if (limit == INT64_MAX) continue;
    const int64_t taken = read_system_kib("/proc/self/status", each.usage_key) +
                          kLaterThreads * thread_stack_bytes() + kLaterMappingBytes;
    const int64_t bytes = std::max<int64_t>(limit - taken, 0);
    if (bytes < least.bytes) least = {bytes, each.name};
  }
  return least;
}

int64_t rlimit_threads() {
  const int64_t limit = std::min(rlimit_bytes(RLIMIT_AS), rlimit_bytes(RLIMIT_DATA));
  return limit == INT64_MAX ? limit : limit / 8 / thread_stack_bytes();
}

Headroom tightest_headroom() {
  return std::ranges::min(cgroup_headroom(), rlimit_headroom(), {}, &Headroom::bytes);
}

}  // namespace headrace
