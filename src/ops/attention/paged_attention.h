#pragma once

#include "ops/attention/attention.h"

// Attention of a step's new tokens over keys and values that are kept in blocks.
namespace headrace {

// What a layer keeps of each token.
struct CacheShape {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;

  bool operator==(const CacheShape&) const = default;
  int64_t block_values() const { return keys_in_block(kv_heads, padded_for_panels(head_dim)); }
  int64_t block_bytes_in_int8() const {
    return kv_heads * ByteHead{padded_for_panels(head_dim)}.bytes();
  }
  // In elements of that type.
  int64_t block_size(at::ScalarType type) const {
    return type == at::kByte ? block_bytes_in_int8() : block_values();
  }
};

// Consecutive tokens of one sequence.
struct TokenRun {
  // Of the sequence, from its start. Those that its window has left may be -1.
  std::span<const int32_t> blocks;
  int64_t position = 0;
  int64_t tokens = 0;
  // The blocks hold this many tokens already, and may be shared, so those are not stored again.
  int64_t stored = 0;
  // Or -1. The tokens of its first block before `position` are first copied from this block, which
  // may get them from an earlier run.
  int32_t lender = -1;
  // Or 0. Unless the mask is Mask::kCausal, each of its tokens sees up to so many keys. They are
  // those up to the end of an image, which is the run, or all of an encoder's, which are stored.
  int64_t seen_keys = 0;
};

// The runs of a step, laid end to end, with their tables on the device.
class PagedRows {
 public:
  // On a GPU, a run of this many tokens goes to flash attention.
  static constexpr int64_t kLongRun = 32;

  struct Run {
    int64_t first_row = 0;
    int64_t position = 0;
    int64_t tokens = 0;
    int64_t stored = 0;
    int64_t table = 0;
    int64_t seen_keys = 0;
    int64_t first_block = 0;  // That it still has.
    std::optional<PartialBlockCopy> copy;
    Tensor starts;  // For flash attention: int32 [[0, tokens], [0, keys from that block on]].

    int64_t keys() const { return seen_keys > 0 ? seen_keys : position + tokens; }
  };

  PagedRows(std::span<const TokenRun> runs, c10::Device device);

  const std::vector<Run>& runs() const { return runs_; }
  const Tensor& rows() const { return rows_; }  // A PagedRow for each token.
  const Tensor& tables() const { return tables_; }
  const Tensor& copies() const { return copies_; }  // Of PartialBlockCopy, or absent.

 private:
  std::vector<Run> runs_;
  Tensor rows_;
  Tensor tables_;
  Tensor copies_;
};

// Stores k and v in `blocks`, which is [blocks, at least block_size], and then attends. Blocks have
// the type of the rest, or are bytes and then hold int8. `lse` is as in Attended, and may be
// absent.
void paged_attention(const AttentionShape& shape, const PagedRows& rows, const Tensor& blocks,
                     const Qkv& qkv, const Tensor& out, const Tensor& lse = {});

// The first of those two alone.
void store_in_blocks(const AttentionShape& shape, const PagedRows& rows, const Tensor& blocks,
                     const Tensor& k, const Tensor& v);

// For `tokens` rows, of which none sees more than `keys`.
int64_t paged_attention_workspace_bytes(int64_t tokens, int64_t keys, const CacheShape& shape,
                                        const Method& method);

}  // namespace headrace
