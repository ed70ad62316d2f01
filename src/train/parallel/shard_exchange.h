#pragma once

#include <deque>
#include <map>

#include "comm/group.h"
#include "plan/training/schedule.h"
#include "runtime/runtime.h"

namespace headrace {

// Moves the parameters that travel, for one pass: whole weights to every rank, and sums of
// gradients to the ranks that hold them. Both go on behind the compute.
class ShardExchange {
 public:
  ShardExchange(const Model& model, const Layout& layout, const Group& group)
      : model_(model), layout_(layout), group_(group) {}

  // Two calls may be gathered at a time: the present one and the next.
  void start_gather(const StageCall& call, const Buffers& buffers);
  // Waits for the oldest gather, whose weights are then at hand.
  void enter();
  std::span<std::byte> weights(ParameterId id) const { return entered_.at(id); }

  // `sum` is this rank's term, of the whole parameter.
  void start_reduce(ParameterId id, const Tensor& sum);
  // This rank's shard of the sum over all ranks. It may be empty.
  Tensor finish_reduce(ParameterId id);

 private:
  using Places = std::map<ParameterId, std::span<std::byte>>;

  struct Gather {
    Places places;
    Transfers transfers;
  };

  struct Reduction {
    Tensor own;
    Transfers transfers;
  };

  const Model& model_;
  const Layout& layout_;
  const Group& group_;
  Tensor buffer_;  // Gathers take its two ends in turn.
  bool takes_start_ = false;
  std::deque<Gather> gathers_;
  Places entered_;
  std::map<ParameterId, Reduction> reductions_;
};

}  // namespace headrace
