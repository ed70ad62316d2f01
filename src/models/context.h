#pragma once

#include <vector>

#include "models/rope_config.h"
#include "ops/embedding.h"
#include "ops/paged_attention.h"

namespace headrace {

// What a stage may know about the tokens whose hidden vectors it is given. Attention goes through
// it, so a stage does not know where the other tokens' keys and values are.
class Context {
 public:
  virtual ~Context() = default;

  const Lookup& ids() const { return ids_; }
  const Tensor& positions() const { return positions_; }
  // Absent if the model has a rope.
  const std::optional<Lookup>& learned_positions() const { return learned_positions_; }
  // Absent if the model has no rope.
  const Tensor& rope_table() const { return rope_table_; }

  virtual void attend(const AttentionShape& shape, const Qkv& qkv,
                      const Attended& attended) const = 0;
  virtual void attend_backward(const AttentionShape& shape, const Qkv& qkv,
                               const Attended& attended, const Tensor& d_out,
                               const Qkv& d_qkv) const = 0;

 protected:
  Context(std::span<const int64_t> ids, std::span<const int64_t> positions, const Rope& rope,
          c10::Device device);

 private:
  Lookup ids_;
  Tensor positions_;
  std::optional<Lookup> learned_positions_;
  Tensor rope_table_;
};

// For sequences laid end to end, whose `starts` are as below.
std::vector<int64_t> restarting_positions(const std::vector<int64_t>& starts);

// Whole sequences laid end to end. Each attends to itself alone, and counts positions from 0.
class PackedContext final : public Context {
 public:
  // `starts` holds the first token of each sequence, and then the number of tokens.
  PackedContext(std::span<const int64_t> ids, std::vector<int64_t> starts, const Rope& rope,
                c10::Device device);

  void attend(const AttentionShape& shape, const Qkv& qkv,
              const Attended& attended) const override {
    attention(shape, sequences_, qkv, attended);
  }
  void attend_backward(const AttentionShape& shape, const Qkv& qkv, const Attended& attended,
                       const Tensor& d_out, const Qkv& d_qkv) const override {
    attention_backward(shape, sequences_, qkv, attended, d_out, d_qkv);
  }

 private:
  Sequences sequences_;
};

// The new tokens of some sequences, whose earlier ones are in the KV cache.
class CachedContext final : public Context {
 public:
  CachedContext(std::span<const int64_t> ids, std::span<const TokenRun> runs, const Rope& rope,
                c10::Device device);

  // The layer of the cache that the next stage attends to.
  void use_blocks(Tensor blocks) { blocks_ = std::move(blocks); }

  void attend(const AttentionShape& shape, const Qkv& qkv,
              const Attended& attended) const override {
    paged_attention(shape, rows_, blocks_, qkv, attended.out, attended.lse);
  }
  void attend_backward(const AttentionShape& shape, const Qkv& qkv, const Attended& attended,
                       const Tensor& d_out, const Qkv& d_qkv) const override;

 private:
  PagedRows rows_;
  Tensor blocks_;
};

}  // namespace headrace
