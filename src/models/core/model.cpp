#include "models/core/model.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "base/sizes.h"
#include "models/loading/multimodal.h"
#include "ops/linear/quantised.h"

namespace headrace {
namespace {

// Each tile is a sweep over the step's hidden vectors, which may be on disk.
constexpr int64_t kMaxTiles = 32;

}  // namespace

const Stage& Model::stage(int32_t index) const {
  if (index == std::ssize(blocks)) return *head;
  return *blocks.at(index);
}

const Encoder* Model::encoder_of(int32_t stage) const {
  const auto found =
      std::ranges::find_if(encoders, [stage](const Encoder& own) { return own.has_stage(stage); });
  return found != encoders.end() ? &*found : nullptr;
}

RowForm Model::output_of(int32_t stage) const {
  const Encoder* encoder = encoder_of(stage);
  return encoder != nullptr ? encoder->outputs[stage - encoder->first_stage]
                            : RowForm{RowKind::kTokens, hidden};
}

const Encoder* Model::attended_encoder() const {
  return !encoders.empty() && encoders[0].is_attended() ? encoders.data() : nullptr;
}

std::vector<ParameterId> Model::trained_ids() const {
  std::vector<ParameterId> ids;
  for (ParameterId id = 0; id < std::ssize(parameters); ++id) {
    if (!parameters[id].is_frozen) ids.push_back(id);
  }
  return ids;
}

std::vector<Parameter> Model::trained() const {
  std::vector<Parameter> all;
  std::ranges::remove_copy_if(parameters, std::back_inserter(all), &Parameter::is_frozen);
  return all;
}

// A frozen language model may be quantised or stacked in any way, so it is all that the files have
// but for what is trained.
StoredTensors Model::unused_in_export() const {
  if (exports_frozen_model()) {
    std::set<std::pair<const File*, int64_t>> replaced;
    for (const Parameter& own : parameters) {
      if (!own.is_frozen) replaced.emplace(own.source.file.get(), own.source.offset);
    }
    StoredTensors kept = stored;
    std::erase_if(kept, [&](const auto& named) {
      return replaced.contains({named.second.file.get(), named.second.offset});
    });
    return kept;
  }
  StoredTensors kept = adapters.empty() ? unused : StoredTensors();
  for (const Parameter& frozen :
       std::span(parameters).subspan(adapters.empty() ? 0 : own().size())) {
    if (!frozen.is_frozen || frozen.source.file == nullptr) continue;
    kept.try_emplace(frozen.name, frozen.source).first->second.shape = frozen.tensor_shape();
  }
  return kept;
}

int32_t Model::last_mixing_stage() const {
  auto last = static_cast<int32_t>(blocks.size()) - 1;
  while (blocks[last]->is_row_wise() || blocks[last]->borrows_cache()) --last;
  return last;
}

int64_t Model::active_parameter_count() const {
  int64_t count = parameter_count();
  for (const std::unique_ptr<const Block>& block : blocks) {
    const RouterShape shape = block->router().value_or(RouterShape());
    for (const ParameterId id : block->expert_parameters(0)) {
      count -= count_values({&parameters[id], 1}) * (shape.experts - shape.chosen);
    }
  }
  return count;
}

WeightFormat Model::format_for(const Parameter& parameter) const {
  if (!parameter.may_be_quantised) return WeightFormat::kPlain;
  const WeightFormat finer = describe(format).finer;
  return parameter.is_delicate && finer != WeightFormat::kPlain ? finer : format;
}

std::string Model::weights_name(DType precision) const {
  if (prequantised_format == WeightFormat::kPlain) return name_of(format, precision);
  if (format == WeightFormat::kPlain) return name_of(prequantised_format);
  return fmt::format("{}+{}", name_of(prequantised_format), name_of(format));
}

int64_t Model::adapter_rank() const {
  int64_t rank = adapters.empty() ? 0 : 1;
  for (const Adapter& adapter : adapters) rank = std::max(rank, adapter.rank);
  return rank;
}

std::vector<ParameterId> Model::with_adapters(std::vector<ParameterId> ids) const {
  const size_t count = ids.size();
  for (const Adapter& adapter : adapters) {
    for (size_t i = 0; i < count; ++i) {
      const auto found = adapter.changes.find(ids[i]);
      if (found == adapter.changes.end()) continue;
      for (const ParameterId id : {found->second.down, found->second.up, found->second.replacements,
                                   found->second.whole}) {
        if (id != kNoParameter && std::ranges::count(ids, id) == 0) ids.push_back(id);
      }
    }
  }
  return ids;
}

ParameterId Model::add_parameter(std::string name, Shape shape, bool transposed) {
  const int64_t rows = shape.at(0);
  parameters.push_back({std::move(name), std::move(shape), transposed, 0, rows});
  return static_cast<ParameterId>(parameters.size() - 1);
}

AffineIds Model::add_affine(const std::string& name, Shape shape, int64_t bias_size,
                            bool transposed) {
  const ParameterId weight = add_parameter(name + ".weight", std::move(shape), transposed);
  parameters[weight].may_be_quantised = parameters[weight].shape.size() == 2;
  return {weight, bias_size > 0 ? add_parameter(name + ".bias", {bias_size}) : kNoParameter};
}

std::vector<ParameterId> Model::add_stack(const std::string& name, int64_t count,
                                          const Shape& shape, bool transposed) {
  std::vector<ParameterId> ids;
  for (int64_t index = 0; index < count; ++index) {
    ids.push_back(add_parameter(name, shape, transposed));
    parameters.back().first_row = index * shape[0];
    parameters.back().tensor_rows = count * shape[0];
    parameters.back().stacked = true;
    parameters.back().may_be_quantised = shape.size() == 2;
  }
  return ids;
}

Tiles Model::add_table(const std::string& name, int64_t tile_rows, int64_t width) {
  tile_rows = std::max(tile_rows, ceil_div(vocabulary, kMaxTiles));
  Tiles table;
  for (int64_t first = 0; first < vocabulary; first += tile_rows) {
    const int64_t rows = std::min(tile_rows, vocabulary - first);
    table.push_back({add_parameter(name, {rows, width > 0 ? width : hidden}), first, rows});
    parameters.back().first_row = first;
    parameters.back().tensor_rows = vocabulary;
    parameters.back().may_be_quantised = true;
  }
  return table;
}

void Model::add_head(const Head::Spec& spec, const Tiles& looked_up, bool tied) {
  embedding = looked_up;
  if (tied) tied_to_head = parameters[embedding[0].id].name;
  head = std::make_unique<Head>(
      spec, tied ? embedding : add_table(head_name_for(text_prefix), embedding[0].rows));
  for (const Tile& tile : head->table()) parameters[tile.id].is_delicate = true;
}

Tiles Model::borrow_table(const Model& owner, Tiles table) {
  for (Tile& tile : table) {
    parameters.push_back(owner.parameters[tile.id]);
    tile.id = static_cast<ParameterId>(parameters.size() - 1);
  }
  return table;
}

size_t Model::add_rope(Rope rope) {
  max_positions = std::max(max_positions, rope.max_positions);
  const size_t index = std::ranges::find(ropes, rope) - ropes.begin();
  if (index == ropes.size()) ropes.push_back(std::move(rope));
  return index;
}

BypassId Model::add_bypass(int64_t width, RowKind rows) {
  bypasses.push_back({rows, width});
  return static_cast<BypassId>(bypasses.size() - 1);
}

void Model::note_dropout(const Config& config, const std::vector<std::string>& keys,
                         double fallback) {
  std::vector<std::string> set;
  for (const std::string& key : keys) {
    const double rate = config.has(key) ? config.number(key, 0) : fallback;
    if (rate > 0) set.push_back(fmt::format("{} {}", key, rate));
  }
  if (!set.empty()) {
    notes.push_back(fmt::format("training applies no dropout, though config.json has {}",
                                fmt::join(set, ", ")));
  }
}

}  // namespace headrace
