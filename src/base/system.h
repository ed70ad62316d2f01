#pragma once

#include <cstdint>

// What the operating system says about this process and the machine.
namespace headrace {

// Physical cores that the process may run on, within its cgroup's CPU quota.
int usable_cores();

// One core's second-level cache, or a modest guess where the system does not tell.
int64_t l2_cache_bytes();

int64_t resident_bytes();
int64_t peak_resident_bytes();

// How much more the process could hold without swapping or passing a cgroup's limit.
int64_t available_ram_bytes();

// Seconds on a clock that never goes back.
double now_seconds();

}  // namespace headrace
