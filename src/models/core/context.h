#pragma once

#include <vector>

#include "models/core/rope_config.h"
#include "ops/attention/paged_attention.h"
#include "ops/attention/recurrent.h"
#include "ops/linear/embedding.h"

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
  // For each of the model's ropes.
  const std::vector<Tensor>& rope_tables() const { return rope_tables_; }

  // For a recurrent block: its runs of tokens, and where their states are.
  virtual const Scans& scans() const = 0;
  virtual StateSlots state_slots() const { return {}; }

  virtual void attend(const AttentionShape& shape, const Qkv& qkv,
                      const Attended& attended) const = 0;
  virtual void attend_backward(const AttentionShape& shape, const Qkv& qkv,
                               const Attended& attended, const Tensor& d_out,
                               const Qkv& d_qkv) const = 0;

 protected:
  Context(std::span<const int64_t> ids, std::span<const int64_t> positions,
          std::span<const Rope> ropes, c10::Device device);

 private:
  Lookup ids_;
  Tensor positions_;
  std::optional<Lookup> learned_positions_;
  std::vector<Tensor> rope_tables_;
};

// For sequences laid end to end, whose `starts` are as below.
std::vector<int64_t> restarting_positions(const std::vector<int64_t>& starts);

// Whole sequences laid end to end. Each attends to itself alone, and counts positions from 0.
class PackedContext final : public Context {
 public:
  // `starts` holds the first token of each sequence, and then the number of tokens.
  PackedContext(std::span<const int64_t> ids, std::vector<int64_t> starts,
                std::span<const Rope> ropes, c10::Device device);

  const Scans& scans() const override { return scans_; }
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
  Scans scans_;
};

// The new tokens of some sequences, whose earlier ones are in the KV cache.
struct CachedTokens {
  std::vector<int64_t> ids;
  std::vector<int64_t> positions;
  std::vector<std::vector<TokenRun>> runs;  // By the cache's group of blocks, and then by sequence.
  std::vector<StateRoute> routes;           // By sequence, if the model has recurrent layers.
};

class CachedContext final : public Context {
 public:
  CachedContext(const CachedTokens& tokens, std::span<const Rope> ropes, c10::Device device);

  // The layer of the cache that the next stage attends to.
  void use_blocks(size_t group, Tensor blocks) {
    group_ = group;
    blocks_ = std::move(blocks);
  }
  void use_states(const StateSlots& states) { states_ = states; }

  const Scans& scans() const override { return scans_; }
  StateSlots state_slots() const override { return states_; }
  void attend(const AttentionShape& shape, const Qkv& qkv,
              const Attended& attended) const override {
    paged_attention(shape, rows_[group_], blocks_, qkv, attended.out, attended.lse);
  }
  void attend_backward(const AttentionShape& shape, const Qkv& qkv, const Attended& attended,
                       const Tensor& d_out, const Qkv& d_qkv) const override;

 private:
  std::vector<PagedRows> rows_;
  Scans scans_;
  size_t group_ = 0;
  Tensor blocks_;
  StateSlots states_;
};

}  // namespace headrace
