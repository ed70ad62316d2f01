#include "base/region.h"

#include <sys/mman.h>
#include <unistd.h>

#include <bit>

#include "base/error.h"
#include "base/growing_region.h"
#include "base/limits.h"
#include "base/parallel.h"
#include "base/sizes.h"

namespace headrace {
namespace {

constexpr int kPrivatePages = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
constexpr int64_t kGrowthStepBytes = 2 * kMiB;

[[noreturn]] void fail_to_map(int64_t bytes) {
  const Headroom headroom = rlimit_headroom();
  if (bytes > headroom.bytes) {
    fail("{} leaves no room for {} more of memory\n  Raise it, or give a smaller --ram.",
         headroom.limit, format_size(bytes));
  }
  fail("the system refused {} of memory\n  Give a smaller --ram.", format_size(bytes));
}

// Maps one step at the start of a free stretch between 1 and 16 TiB, where Linux puts nothing
// unasked. Returns null on a machine that lacks such addresses.
void* map_apart() {
  for (int64_t address = 1024 * kGiB; address < 16384 * kGiB; address += 256 * kGiB) {
    void* wanted = std::bit_cast<void*>(address);
    void* data = mmap(wanted, kGrowthStepBytes, PROT_READ | PROT_WRITE, kPrivatePages, -1, 0);
    if (data == wanted) return data;
    if (data != MAP_FAILED) munmap(data, kGrowthStepBytes);
  }
  return nullptr;
}

}  // namespace

Region map_host_memory(int64_t bytes) {
  if (bytes == 0) return nullptr;
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, kPrivatePages, -1, 0);
  if (data == MAP_FAILED) fail_to_map(bytes);
  madvise(data, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(data), [bytes](std::byte* start) { munmap(start, bytes); }};
}

Region claim_host_memory(int64_t bytes) {
  Region region = map_host_memory(bytes);
  parallel_ranges(bytes, 16 * kMiB, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; at += kDiskPageBytes) region.get()[at] = std::byte{0};
  });
  return region;
}

void release_host_pages(std::byte* start, int64_t bytes) {
  const auto address = std::bit_cast<int64_t>(start);
  const int64_t page_bytes = sysconf(_SC_PAGESIZE);
  const int64_t first = round_up(address, page_bytes);
  const int64_t end = round_down(address + bytes, page_bytes);
  if (first >= end) return;
  madvise(start + (first - address), end - first, MADV_NOHUGEPAGE);
  madvise(start + (first - address), end - first, MADV_DONTNEED);
}

GrowingRegion::GrowingRegion(int64_t most_bytes)
    : mapped_bytes_(std::make_shared<int64_t>(most_bytes)) {
  void* data = rlimit_headroom().limit.empty() ? nullptr : map_apart();
  if (data == nullptr) {
    region_ = map_host_memory(most_bytes);
    return;
  }
  *mapped_bytes_ = kGrowthStepBytes;
  madvise(data, kGrowthStepBytes, MADV_HUGEPAGE);
  region_ = {static_cast<std::byte*>(data),
             [bytes = mapped_bytes_](std::byte* start) { munmap(start, *bytes); }};
}

void GrowingRegion::grow_to(int64_t bytes) {
  if (bytes <= *mapped_bytes_) return;
  const int64_t grown = round_up(bytes, kGrowthStepBytes);
  if (mremap(region_.get(), *mapped_bytes_, grown, 0) == MAP_FAILED) {
    fail_to_map(grown - *mapped_bytes_);
  }
  *mapped_bytes_ = grown;
}

}  // namespace headrace
