#include "table/card_reader.h"

#include <c10/core/DeviceGuard.h>

#include "device/cuda_driver.h"
#include "ops/row_copy.h"

namespace headrace {

CardReader::~CardReader() {
  try {
    wait();
  } catch (...) {  // NOLINT(bugprone-empty-catch): a card that has failed reads no more.
  }
}

void CardReader::gather(const Region& memory, const Tensor& rows, const Tensor& picks,
                        const Tensor& to, const Tensor& places) {
  const c10::Device card = to.device();
  const c10::DeviceGuard on_card(card);
  const std::scoped_lock lock(mutex_);
  // Cards share one address space, so the first one's address serves all.
  if (!mapped_) mapped_ = map_for_card(card.index(), memory, rows.numel());
  // In the order of their addresses, rows share the card's translations of them.
  const auto [sorted, order] = picks.to(card).sort();
  copy_rows(view_memory(mapped_.get(), rows.numel(), at::kByte, card).view(rows.sizes()), sorted,
            to, places.defined() ? places.to(card).index_select(0, order) : order);
  const c10::Stream stream = c10::impl::getDeviceGuardImpl(card.type())->getStream(card);
  last_reads_.try_emplace(stream, card.type()).first->second.record(stream);
}

void CardReader::wait() {
  const std::scoped_lock lock(mutex_);
  for (const auto& [stream, event] : last_reads_) {
    const c10::DeviceGuard on_card(stream.device());
    event.synchronize();
  }
  last_reads_.clear();
}

}  // namespace headrace
