#pragma once

#include "models/core/model.h"

// LoRA adapters in the form that PEFT saves.
namespace headrace {

inline constexpr const char* kAdapterConfigName = "adapter_config.json";
inline constexpr const char* kAdapterWeightsStem = "adapter_model";
inline constexpr int64_t kMaxRank = 512;
inline constexpr int64_t kMaxAdaptedTokens = 4096;

enum class Treatment : uint8_t { kFrozen, kAdapted, kTrained };

// Of each part of a model. Whisper's decoder is its language model.
struct Tuning {
  Treatment encoder = Treatment::kFrozen;
  Treatment projector = Treatment::kFrozen;
  Treatment llm = Treatment::kFrozen;

  Treatment of(Part part) const {
    return std::array{encoder, projector, llm}[static_cast<size_t>(part)];
  }
};

// The adapter that a run trains. It is a new one, or goes on from a stored one.
struct LoraOptions {
  std::optional<std::filesystem::path> stored;
  std::optional<int64_t> rank;
  std::optional<double> alpha;       // Twice the rank, if absent.
  std::optional<double> dropout;     // The stored one's, or none.
  std::vector<std::string> modules;  // Endings of their names. Empty for every projection.
  std::vector<int64_t> tokens;       // Whose rows of the embedding and the head it replaces.
  std::string base_name;             // By which its config names the model.
  std::string base_revision;         // That model's commit on the Hub, or empty.

  bool is_wanted() const { return stored || rank; }
};

// Both add an adapter to the model, and read no values. They throw InputError for one that does
// not fit the model, or that needs a feature of PEFT which is not implemented.
void add_stored_adapter(Model& model, const std::filesystem::path& folder);
// A new adapter changes nothing until it is trained. It starts from the seed as PEFT's would.
// It holds a copy of each part that is to be trained, as PEFT's modules_to_save.
void add_trained_adapter(Model& model, const LoraOptions& options, uint64_t seed,
                         const Tuning& tuning = {.llm = Treatment::kAdapted});

}  // namespace headrace
