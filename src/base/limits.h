#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

// The limits that cgroups and rlimits put on this process. Without one, a count is INT64_MAX.
namespace headrace {

// How much more memory the process may take, and the limit that says so, as its user knows it.
struct Headroom {
  int64_t bytes = INT64_MAX;
  std::string_view limit;
};

// Of cgroup v2 or v1, the tightest of the process's own group and its ancestors. `root` holds
// proc/ and sys/.
Headroom cgroup_headroom(const std::filesystem::path& root = "/");
int64_t cgroup_cores(const std::filesystem::path& root = "/");

// Of RLIMIT_AS and RLIMIT_DATA, which count what is mapped, touched or not. It leaves out what the
// stacks of threads that start later will take.
Headroom rlimit_headroom();

// The compute threads whose stacks take no more than an eighth of those rlimits.
int64_t rlimit_threads();

Headroom tightest_headroom();

}  // namespace headrace
