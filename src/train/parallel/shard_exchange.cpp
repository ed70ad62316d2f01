#include "train/parallel/shard_exchange.h"

#include <ATen/ops/empty.h>

namespace headrace {

void ShardExchange::start_gather(const StageCall& call, const Buffers& buffers) {
  if (!buffer_.defined()) {
    buffer_ =
        at::empty({gather_buffer_bytes(layout_)}, at::dtype(at::kByte).device(buffers.device()));
  }
  const DType precision = layout_.shape.format.precision;
  takes_start_ = !takes_start_;
  int64_t offset = takes_start_ ? 0 : buffer_.numel() - call.gathered_bytes;
  Gather& gather = gathers_.emplace_back();
  for (const ParameterId id : call.parameters) {
    if (!layout_.parameters[id].travels) continue;
    const int64_t bytes = model_.parameters[id].bytes(precision);
    const Tensor whole = buffer_.narrow(0, offset, bytes).view(scalar_type(precision));
    offset += round_up(bytes, Layout::kGatherAlignment);
    gather.places[id] = {static_cast<std::byte*>(whole.data_ptr()), whole.nbytes()};
    for (const Shard& shard : layout_.shards_of(id)) {
      const Tensor part = whole.narrow(0, shard.first, shard.values);
      if (shard.rank == group_.rank()) {
        part.copy_(buffers.view(layout_.parameters[id].weights, {-1}, precision));
      }
      group_.broadcast(part, shard.rank, gather.transfers);
    }
  }
}

void ShardExchange::enter() {
  gathers_.at(0).transfers.wait();
  entered_ = std::move(gathers_.front().places);
  gathers_.pop_front();
}

void ShardExchange::start_reduce(ParameterId id, const Tensor& sum) {
  const ParameterEntries& own = layout_.parameters[id];
  Reduction& reduction = reductions_[id];
  reduction.own = sum.narrow(0, own.first_value, own.values);
  if (!own.travels) return;
  for (const Shard& shard : layout_.shards_of(id)) {
    group_.reduce(sum.narrow(0, shard.first, shard.values), shard.rank, reduction.transfers);
  }
}

Tensor ShardExchange::finish_reduce(ParameterId id) {
  reductions_.at(id).transfers.wait();
  return reductions_.extract(id).mapped().own;
}

}  // namespace headrace
