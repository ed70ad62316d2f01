#pragma once

#include <vector>

#include "models/core/encoder.h"
#include "ops/attention/paged_attention.h"
#include "ops/attention/recurrent.h"
#include "ops/linear/embedding.h"

namespace headrace {

// What a stage may know about the tokens whose hidden vectors it is given. Attention goes through
// it, so a stage does not know where the other tokens' keys and values are.
class Context {
 public:
  // As MediaTokens::Splice, on the device.
  struct Splice {
    Tensor tokens;
    Tensor features;
  };

  virtual ~Context() = default;

  const Lookup& ids() const { return ids_; }
  const Tensor& positions() const { return positions_; }
  // Absent if the model has a rope.
  const std::optional<Lookup>& learned_positions() const { return learned_positions_; }
  // For each of the model's ropes.
  const std::vector<Tensor>& rope_tables() const { return rope_tables_; }

  // It is empty if no token is of that modality.
  const Splice& splice(Modality modality) const { return splices_[static_cast<size_t>(modality)]; }
  // In training, for cross-attention: the sequences with their encoder's rows.
  const Sequences& across() const;
  // In an encoder: the media whose rows these are, in order, and the content of one.
  virtual std::span<const Medium> media() const { return {}; }
  virtual MediumContent content_of(const Medium& medium) const { return medium.content; }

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
          std::span<const Rope> ropes, c10::Device device, const MediaTokens& media);

 private:
  Lookup ids_;
  Tensor positions_;
  std::optional<Lookup> learned_positions_;
  std::vector<Tensor> rope_tables_;
  std::array<Splice, kModalityCount> splices_;
  std::optional<Sequences> across_;
};

// For sequences laid end to end, whose `starts` are as below.
std::vector<int64_t> restarting_positions(const std::vector<int64_t>& starts, int64_t first = 0);

// Whole sequences laid end to end. Each attends to itself alone, and counts positions from 0.
class PackedContext : public Context {
 public:
  // `starts` and `last_keys` are as for Sequences.
  PackedContext(std::span<const int64_t> ids, std::vector<int64_t> starts,
                std::span<const Rope> ropes, c10::Device device, const MediaTokens& media = {},
                std::vector<int64_t> last_keys = {}, int64_t first_position = 0);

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

// The rows or the tokens of some media, each of which is a sequence. The media and the loader must
// outlive it.
class MediaContext final : public PackedContext {
 public:
  MediaContext(const Encoder& encoder, std::span<const Medium> media, RowKind kind,
               c10::Device device, const MediaLoader* load = nullptr);

  std::span<const Medium> media() const override { return media_; }
  MediumContent content_of(const Medium& medium) const override;

 private:
  std::span<const Medium> media_;
  const MediaLoader* load_;
};

// The new tokens of some sequences, whose earlier ones are in the KV cache.
struct CachedTokens {
  std::vector<int64_t> ids;
  std::vector<int64_t> positions;
  std::vector<std::vector<TokenRun>>
      runs;                        // By the cache's group of blocks, and last the encoder's.
  std::vector<StateRoute> routes;  // By sequence, if the model has recurrent layers.
  MediaTokens media;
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
