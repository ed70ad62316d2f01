#pragma once

#include <cmath>

#include "ops/operation.h"
#include "ops/tensor.h"

// Attention within packed sequences. Consecutive query heads share a key head.
namespace headrace {

// Which keys of its sequence a query sees.
enum class Mask : uint8_t {
  kCausal,
  kCausalOutsideMedia,  // The tokens of one image also see each other.
  kNone,
};

struct AttentionShape {
  int64_t head_dim = 0;
  int64_t window = 0;     // A query sees this many keys, its own included. 0 is all.
  int64_t scale_dim = 0;  // Scores are divided by its root. 0 is head_dim.
  Mask mask = Mask::kCausal;

  float scale() const {
    return 1 / std::sqrt(static_cast<float>(scale_dim > 0 ? scale_dim : head_dim));
  }
};

// Sequences laid end to end.
class Sequences {
 public:
  // Flash attention pads each sequence of a call with 128 rows of scratch, so calls take few.
  static constexpr int64_t kMaxGroup = 128;

  struct Group {
    int64_t begin = 0;  // Its rows.
    int64_t end = 0;
    int64_t longest = 0;
    Tensor starts;  // int32 on the device, counted from `begin`.
  };

  // `starts` holds the first row of each sequence, and then the number of rows. For
  // Mask::kCausalOutsideMedia, `last_keys` has the last key that each row sees, counted within its
  // sequence. It may be empty if there are no media.
  Sequences(std::vector<int64_t> starts, c10::Device device, std::vector<int64_t> last_keys = {});
  // For cross-attention, whose keys are other rows. A sequence may have none, and then yields
  // zeros.
  Sequences(std::vector<int64_t> starts, std::vector<int64_t> key_starts, c10::Device device);

  const std::vector<int64_t>& starts() const { return starts_; }
  const std::vector<int64_t>& key_starts() const { return key_starts_; }
  // Empty unless this shape's mask needs them.
  std::span<const int64_t> last_keys(const AttentionShape& shape) const {
    return std::span(last_keys_)
        .first(shape.mask == Mask::kCausalOutsideMedia ? last_keys_.size() : 0);
  }
  // There are none on a CPU.
  const std::vector<Group>& groups() const { return groups_; }
  const std::vector<Group>& key_groups() const { return key_groups_; }

 private:
  std::vector<int64_t> starts_;
  std::vector<int64_t> key_starts_;
  std::vector<int64_t> last_keys_;
  std::vector<Group> groups_;
  std::vector<Group> key_groups_;
};

struct Qkv {
  Tensor q;  // [tokens, heads * head_dim]
  Tensor k;  // [keys, kv_heads * head_dim]
  Tensor v;
};

struct Attended {
  Tensor out;  // As q.
  Tensor lse;  // fp32 [tokens, heads]: the logsumexp of the scores.
};

// Views of rows that hold q, k and v side by side.
Qkv split_qkv(const Tensor& joined, int64_t q_width);

void attention(const AttentionShape& shape, const Sequences& sequences, const Qkv& qkv,
               const Attended& attended);

void attention_backward(const AttentionShape& shape, const Sequences& sequences, const Qkv& qkv,
                        const Attended& attended, const Tensor& d_out, const Qkv& d_qkv);

// The reference for one sequence, where q has only its last tokens, and there are no media. The lse
// may be absent.
void attention_of_last(const AttentionShape& shape, const Qkv& qkv, const Attended& attended);
int64_t last_attention_workspace_bytes(int64_t queries, int64_t keys, int64_t heads,
                                       int64_t kv_heads, int64_t head_dim);

// `tokens` is the larger of the numbers of queries and of keys.
int64_t attention_workspace_bytes(int64_t tokens, int64_t heads, int64_t head_dim,
                                  const Method& method);

}  // namespace headrace
