#pragma once

#include "comm/group.h"
#include "models/core/context.h"

namespace headrace {

// Packed sequences whose tokens are split among the ranks of a group. Around attention the ranks
// trade, so that each has every token of some heads (Ulysses: Jacobs et al., 2023).
class SplitContext final : public Context {
 public:
  // All is as for a PackedContext, and but for `media` of all ranks together.
  SplitContext(std::span<const int64_t> ids, std::vector<int64_t> starts,
               std::span<const Rope> ropes, c10::Device device, Group group,
               const MediaTokens& media = {}, std::vector<int64_t> last_keys = {});

  // The first of so many tokens that a rank has.
  static int64_t first_token_of(int32_t rank, int32_t ranks, int64_t tokens) {
    return rank * tokens / ranks;
  }

  const Scans& scans() const override;
  void attend(const AttentionShape& shape, const Qkv& qkv, const Attended& attended) const override;
  void attend_backward(const AttentionShape& shape, const Qkv& qkv, const Attended& attended,
                       const Tensor& d_out, const Qkv& d_qkv) const override;

 private:
  Sequences sequences_;
  Group group_;
};

}  // namespace headrace
