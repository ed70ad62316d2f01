#pragma once

#include <optional>
#include <string>

#include "base/region.h"
#include "base/sizes.h"

// What only NVIDIA's driver can do or tell. Its library is opened at first use, so nothing here
// needs a toolkit to build or a driver to load.
namespace headrace {

// The card of this index, or why there is none to use.
struct CudaCard {
  std::string model;
  std::string pci_bus_id;  // NVML numbers cards its own way, and finds this one by it.
  int capability = 0;      // 90 is 9.0.
  int driver_version = 0;  // The newest CUDA that the driver runs. 13000 is 13.0.
  std::string obstacle;    // The cause, and on a line of its own the fix. Empty if there is none.
  bool expected = true;    // False if the machine has no card, or the user has hidden them all.
};

CudaCard find_cuda_card(int index);

// Some drivers refuse to lock much at once. A larger region is then locked in pieces, which end at
// addresses that are multiples of this. CUDA refuses a copy that spans two of them.
inline constexpr int64_t kLockedPieceBytes = kGiB;
inline int64_t bytes_to_end_of_piece(const std::byte* host) {
  return kLockedPieceBytes - reinterpret_cast<intptr_t>(host) % kLockedPieceBytes;
}

// As claim_host_memory, and page-locked for this card. Throws InputError if the driver refuses.
Region claim_page_locked_memory(int index, int64_t bytes);

// Page-locks memory of the host for every card, and returns it at the address at which this card's
// kernels read it. It is unlocked when the result goes. Throws as above.
Region map_for_card(int index, const Region& host, int64_t bytes);

// `ulimit -l`, unless it is unlimited. Only some drivers are held to it.
std::optional<int64_t> page_lock_limit_bytes();

}  // namespace headrace
