#include "models/adapters/peft_tensors.h"

#include <algorithm>

#include "base/error.h"
#include "models/adapters/peft.h"
#include "models/adapters/peft_names.h"
#include "models/loading/source_reader.h"

namespace headrace {
namespace {

constexpr int64_t kComparedValues = int64_t{1} << 17;

// The copy has the type that the model was loaded in, which may not be that of its files.
bool is_copy_of(const Parameter& tile, const StoredTensor& whole) {
  if (!whole.dtype || whole.shape != tile.tensor_shape()) return false;
  if (tile.source.file == nullptr) return true;
  Parameter copy = tile;
  copy.source = whole;
  SourceReader own_reader(4 * kComparedValues);
  SourceReader copy_reader(4 * kComparedValues);
  for (int64_t at = 0; at < tile.size(); at += kComparedValues) {
    const int64_t count = std::min(kComparedValues, tile.size() - at);
    const Tensor copied = copy_reader.read(copy, tile.first_row * tile.shape[1] + at, count);
    if (!own_reader.read(tile, at, count).to(copied.scalar_type()).equal(copied)) return false;
  }
  return true;
}

void check_copy(const Model& model, const Tiles& table, const std::string& name,
                const StoredTensor& copy) {
  if (model.parameters[table[0].id].is_stored_quantised) {
    refuse(
        "{}: tensor \"{}\" replaces the model's own, which is quantised\n  Give the model that it "
        "was made from, with --weights.",
        copy.file->name(), name);
  }
  const auto agrees = [&](const Tile& tile) { return is_copy_of(model.parameters[tile.id], copy); };
  if (std::ranges::all_of(table, agrees)) return;
  refuse(
      "{}: tensor \"{}\" differs from the model's own, which it would replace\n  It was resized or "
      "trained, or is another model's. If it is for this model, merge the adapter with PEFT.",
      copy.file->name(), name);
}

}  // namespace

StoredTensors read_adapter_tensors(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / (std::string(kAdapterWeightsStem) + ".safetensors");
  std::error_code missing;
  if (!exists(path, missing) && exists(folder / "adapter_model.bin", missing)) {
    refuse("{}: this adapter is a pickle, which is never read\n  Save it again with a recent PEFT.",
           folder.string());
  }
  return read_safetensors(path);
}

void drop_idle_changes(StoredTensors& tensors) {
  constexpr std::string_view kUp = "lora_B.weight";
  for (const auto& [name, tensor] : StoredTensors(tensors)) {
    if (!name.ends_with(kUp) || !is_all_zeros(tensor)) continue;
    tensors.erase(name);
    tensors.erase(name.substr(0, name.size() - kUp.size()) + "lora_A.weight");
  }
}

void drop_table_copies(const Model& model, StoredTensors& tensors) {
  const auto drop = [&](const std::string& module, const Tiles& table) {
    for (const char* ending : {"weight", "token_adapter.base_layer.weight"}) {
      const auto found = tensors.extract(fmt::format("{}{}.{}", kPeftPrefix, module, ending));
      if (found) check_copy(model, table, found.key(), found.mapped());
    }
  };
  const Tiles& embedding = model.embedding;
  drop(module_of(model.parameters[embedding[0].id]), embedding);
  drop("lm_head", model.head->table());
  // With a tied head come the embedding's trained rows a second time.
  const auto twin = tensors.find(fmt::format("{}lm_head.{}", kPeftPrefix, kReplacementsName));
  const Parameter& last = model.parameters.back();
  if (twin != tensors.end() && !model.tied_to_head.empty() &&
      last.name.ends_with(kReplacementsName) && same_contents(last.source, twin->second)) {
    tensors.erase(twin);
  }
}

}  // namespace headrace
