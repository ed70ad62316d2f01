#pragma once

#include <c10/core/Event.h>

#include <mutex>
#include <unordered_map>

#include "base/region.h"
#include "ops/tensor.h"

namespace headrace {

// Lets NVIDIA cards gather rows straight from one region of the host. The region is page-locked
// when a card first reads it, so a program that never does starts no driver. Thread-safe.
class CardReader {
 public:
  CardReader() = default;
  ~CardReader();
  CardReader(const CardReader&) = delete;
  CardReader& operator=(const CardReader&) = delete;

  // copy_rows, queued on the current stream of the card that `to` is on. `rows` is bytes over all
  // of `memory`. The indices may be anywhere.
  void gather(const Region& memory, const Tensor& rows, const Tensor& picks, const Tensor& to,
              const Tensor& places);
  // Until all that was queued has read its rows. They may then be changed.
  void wait();

 private:
  std::mutex mutex_;
  Region mapped_;
  std::unordered_map<c10::Stream, c10::Event> last_reads_;
};

}  // namespace headrace
