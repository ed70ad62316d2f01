#pragma once

#include "models/core/model.h"

namespace headrace {

// Tells a model from every other by all that decides its logits: each byte of its weights, their
// format, its config, the precision, the cache's type, and an adapter's bytes and scales. KV
// blocks, a batch's results and the router all go by it. Stored caches depend on it, so it never
// changes.
//
// It is given the weights by whoever reads them anyway. Their hashes are remembered by the versions
// of their files, so that a later start need not read them. For one thread. The model must outlive
// it.
class ModelIdentity {
 public:
  struct Options {
    std::string config;
    // Without it, the identities tell only this model's adapters apart, and need no weights.
    bool covers_weights = false;
    std::optional<std::filesystem::path> memo_folder;  // Where hashes are remembered.
    bool covers_encoders = true;                       // Their weights are read.
    bool has_int8_cache = false;
  };

  ModelIdentity(const Model& model, DType precision, Options options);

  bool needs(ParameterId id) const { return !parts_[part_of(id)].is_known; }
  // Each byte of the source of a parameter that it needs, once, in any order. They are whole rows,
  // or whole slices of a serving plan if it is stored quantised.
  void add(ParameterId id, int64_t offset, std::span<const std::byte> bytes);
  // Reads all that it needs itself instead. `on_progress` gets the share that is done, and may
  // throw.
  void read_weights(const std::function<void(double)>& on_progress);

  // Once it has all: that of the model, and then of the model with each adapter.
  std::vector<std::string> finish();
  // After that: what more decides the features of media. Those identities leave it out, so that the
  // blocks of a text are the same with or without encoders. Empty if it covers none.
  std::string of_encoders() const;

 private:
  // The language model's own parameters, those of one adapter, or last those of the encoders.
  struct Share {
    uint64_t sum = 0;
    bool is_known = false;
    std::optional<std::string> sources = "";  // Where its bytes lie, unless a file has no version.
  };

  size_t part_of(ParameterId id) const;

  const Model& model_;
  DType precision_;
  Options options_;
  std::vector<Share> parts_;
};

// Short forms of identities, for other processes to compare.
std::vector<std::string> fingerprints_of(std::vector<std::string> identities,
                                         const std::string& of_encoders = "");

}  // namespace headrace
