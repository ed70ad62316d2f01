#include "base/system.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <set>
#include <string>

#include "base/error.h"
#include "base/limits.h"
#include "base/sizes.h"
#include "base/system_files.h"

namespace headrace {

int allowed_cores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return 1;
  std::set<int64_t> cores;  // Each by its first hardware thread.
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    const auto path =
        fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu);
    cores.insert(read_system_number(path).value_or(cpu));
  }
  return static_cast<int>(cores.size());
}

int usable_cores() {
  const auto count = std::min<int64_t>({allowed_cores(), cgroup_cores(), rlimit_threads()});
  return static_cast<int>(std::max<int64_t>(count, 1));
}

std::string processor_name() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    if (const size_t at = line.find(": ");
        line.starts_with("model name") && at != std::string::npos) {
      return line.substr(at + 2);
    }
  }
  return "CPU";
}

int64_t l2_cache_bytes() {
  static const int64_t reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  return reported > 0 ? reported : 512 * kKiB;
}

int64_t resident_bytes() { return read_system_kib("/proc/self/status", "VmRSS:"); }

int64_t peak_resident_bytes() { return read_system_kib("/proc/self/status", "VmHWM:"); }

int64_t available_ram_bytes() {
  return std::min(read_system_kib("/proc/meminfo", "MemAvailable:"), tightest_headroom().bytes);
}

ProcessUsage process_usage() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  const auto seconds = [](const timeval& time) {
    return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_usec) * 1e-6;
  };
  return {seconds(usage.ru_utime) + seconds(usage.ru_stime), usage.ru_majflt};
}

std::string read_system_line(const std::string& path) {
  std::ifstream file(path);
  std::string line;
  std::getline(file, line);
  return line;
}

double now_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace headrace
