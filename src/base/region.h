#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace headrace {

// Owns a page-aligned range of host or device memory.
using Region = std::shared_ptr<std::byte>;

// Zeroed host memory straight from the system, on huge pages where they are offered. A page counts
// towards the process's size only once it is touched.
Region map_host_memory(int64_t bytes);

// The same, with every page in place at once, as page-locked memory is. A shortage then shows at
// the start, and no step pays for page faults.
Region claim_host_memory(int64_t bytes);

// Gives the whole pages among some of that memory back to the system. They then hold zeros, and no
// huge page of their neighbours covers them.
void release_host_pages(std::byte* start, int64_t bytes);

}  // namespace headrace
