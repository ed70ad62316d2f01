// Where each block's keys and values, or its state, lie in the blocks of the KV cache.

#include "base/error.h"
#include "base/sizes.h"
#include "plan/serving/serving_plan.h"

namespace headrace {

CacheLayout cache_layout_of(const Model& model, DType precision) {
  CacheLayout layout;
  int64_t state_values = 0;
  int64_t band_values = 0;
  for (const std::unique_ptr<const Block>& block : model.blocks) {
    int64_t bytes = 0;
    if (const std::optional<CacheShape> shape = block->cache_shape()) {
      bytes = shape->block_values() * size_of(precision);
      layout.layers += block->borrows_cache() ? 0 : 1;
    } else if (const std::optional<RecurrentShape> state = block->state_shape()) {
      HEADRACE_CHECK(band_values == 0 || band_values == state->band_values(),
                     "the keys of all recurrent layers must have one size");
      band_values = state->band_values();
      state_values += state->state_values();
      bytes = band_values * 4;
    }
    layout.layer_bytes = std::max(layout.layer_bytes, round_up(bytes, kDiskPageBytes));
    if (block->borrows_cache()) layout.has_layers_in_turn = false;
  }
  if (band_values == 0) return layout;
  layout.layers = std::max<int64_t>(layout.layers, 1);
  layout.page_values = round_down(layout.layer_bytes / 4, band_values);
  layout.state_blocks = ceil_div(state_values, layout.page_values * layout.layers);
  layout.has_layers_in_turn = false;
  return layout;
}

void assign_cache(const Model& model, const CacheLayout& layout,
                  std::span<ServingPlan::Visit> visits) {
  std::vector<int64_t> layers_of_bypasses(model.bypass_widths.size());
  int64_t layers = 0;
  int64_t state_values = 0;
  for (ServingPlan::Visit& visit : visits) {
    if (visit.tile) continue;
    const Block& block = *model.blocks[visit.stage];
    if (const std::optional<RecurrentShape> state = block.state_shape()) {
      visit.first_state_value = std::exchange(state_values, state_values + state->state_values());
      visit.cache_layer = (state_values - 1) / layout.page_values / layout.state_blocks;
    } else if (block.borrows_cache()) {
      visit.cache_layer = layers_of_bypasses[block.bypasses()[0].id];
    } else if (block.cache_shape()) {
      visit.cache_layer = layers++;
      for (const BypassUse use : block.bypasses()) layers_of_bypasses[use.id] = visit.cache_layer;
    }
  }
}

}  // namespace headrace
