#pragma once

#include <cstdint>
#include <optional>

// `--ram` for the commands that make no plan, and the refusal that all commands share.
namespace headrace {

// Throws InputError, naming the smallest budget that works, unless `more_bytes` on top of what the
// process holds fit in `ram_bytes` and in the process's limits. So must the command's peak so far.
// Returns what the budget has to spare beyond that, which by default is most of what is free.
int64_t check_ram(int64_t more_bytes, std::optional<int64_t> ram_bytes);

// For a command that starts inside a longer program, whose earlier peak is not the command's.
void forget_peak_ram();

// Throws that InputError. It also names an rlimit or a cgroup that stands in the way.
[[noreturn]] void refuse_ram(int64_t least_bytes, int64_t budget_bytes);

}  // namespace headrace
