#include "plan/serving/cache_layout.h"

#include <bit>
#include <map>

#include "base/error.h"
#include "base/sizes.h"

namespace headrace {

int64_t CacheGroup::first_needed(int64_t position) const {
  if (kind == Kind::kFull) return 0;
  const int64_t behind = kind == Kind::kState ? 1 : window - 1;
  return std::max<int64_t>(position - behind, 0) / kBlockTokens;
}

int64_t CacheGroup::most_needed() const {
  if (kind == Kind::kFull) return INT32_MAX;
  return kind == Kind::kState ? 1 : ceil_div(window - 1, kBlockTokens) + 1;
}

std::string CacheGroup::name() const {
  const std::array<std::string, 3> kinds{"full-", fmt::format("window{}-", window), "state-"};
  return fmt::format("{}{}{}x{}", is_int8 ? "int8-" : "",
                     number == 0 ? "" : kinds[static_cast<size_t>(kind)], layers, layer_bytes);
}

CacheLayout CacheLayout::of(const Model& model, DType precision, bool is_int8) {
  using Kind = CacheGroup::Kind;
  std::map<std::pair<Kind, int64_t>, std::vector<std::pair<int32_t, int64_t>>> stages_and_bytes;
  for (int32_t stage = 0; stage < std::ssize(model.blocks); ++stage) {
    const Block& block = *model.blocks[stage];
    if (const std::optional<RecurrentShape> state = block.state_shape()) {
      stages_and_bytes[{Kind::kState, 0}].emplace_back(stage, state->state_values() * 4);
    } else if (const std::optional<CacheShape> shape = block.cache_shape()) {
      const int64_t window = block.window() < model.max_positions ? block.window() : 0;
      stages_and_bytes[{window > 0 ? Kind::kWindow : Kind::kFull, window}].emplace_back(
          stage,
          is_int8 ? shape->block_bytes_in_int8() : shape->block_values() * size_of(precision));
    }
  }
  CacheLayout layout{.places = std::vector<CachePlace>(model.stage_count())};
  std::map<BypassId, CachePlace> lent;
  for (const auto& [key, members] : stages_and_bytes) {
    const auto index = static_cast<int32_t>(layout.groups.size());
    const bool is_sole = stages_and_bytes.size() == 1 && key.first != Kind::kState;
    CacheGroup& group =
        layout.groups.emplace_back(CacheGroup{.kind = key.first,
                                              .window = key.second,
                                              .number = is_sole ? 0 : index + 1,
                                              .is_int8 = is_int8 && key.first != Kind::kState});
    for (const auto& [stage, bytes] : members) {
      const Block& block = *model.blocks[stage];
      group.layer_bytes = std::max(group.layer_bytes, round_up(bytes, kDiskPageBytes));
      if (block.borrows_cache()) {
        layout.places[stage] = lent[block.bypasses()[0].id];
        continue;
      }
      const auto layer = static_cast<int32_t>(group.layers++);
      layout.places[stage] = {index, layer};
      for (const BypassUse use : block.bypasses()) lent[use.id] = {index, layer, true};
    }
  }
  for (int32_t stage = 0; stage < std::ssize(model.blocks); ++stage) {
    const std::optional<CacheShape> shape = model.blocks[stage]->encoder_cache_shape();
    if (!shape) continue;
    layout.encoder_blocks = ceil_div(model.attended_encoder()->geometry.max_rows, kBlockTokens);
    if (!layout.encoder) layout.encoder = CacheGroup{.kind = Kind::kEncoder};
    layout.encoder->layer_bytes =
        layout.encoder_blocks * shape->block_values() * size_of(precision);
    layout.places[stage] = {CachePlace::kEncoderGroup,
                            static_cast<int32_t>(layout.encoder->layers++)};
  }
  return layout;
}

bool CacheLayout::can_take_turns(int64_t pool_layers) const {
  return !has_states() && !encoder && std::ranges::none_of(places, &CachePlace::is_borrowed) &&
         std::ranges::max(groups, {}, &CacheGroup::layers).layers > pool_layers;
}

int64_t CacheLayout::layers() const {
  int64_t sum = 0;
  for (const CacheGroup& group : groups) sum += group.layers;
  return sum;
}

int64_t CacheLayout::bytes(const CacheSize& size, int64_t pool_layers) const {
  int64_t sum = encoder ? size.encodings * encoder->slot_bytes() : 0;
  for (const CacheGroup& group : groups) {
    sum += size.of(group) * std::min(group.layers, pool_layers) * group.layer_bytes;
  }
  return sum;
}

int64_t CacheLayout::slots(const CacheSize& size) const {
  int64_t sum = 0;
  for (const CacheGroup& group : groups) sum += size.of(group);
  return sum;
}

int64_t CacheLayout::window_blocks() const {
  const bool has_window = !paged().empty() && paged().back().kind == CacheGroup::Kind::kWindow;
  return has_window ? paged().back().most_needed() : 0;
}

int64_t CacheLayout::state_period() const {
  const int64_t blocks = ceil_div(state_bytes(), std::max(block_bytes(), kDiskPageBytes));
  return static_cast<int64_t>(std::bit_ceil<uint64_t>(blocks));
}

}  // namespace headrace
