#include "models/core/stage.h"

namespace headrace {

Call Stage::call_with(Tiles tiles) const {
  Call call{.parameters = parameters_, .tiles = std::move(tiles)};
  for (const Tile& tile : call.tiles) call.parameters.push_back(tile.id);
  return call;
}

std::vector<Call> Block::calls(const Split& /*split*/) const {
  std::vector<Call> calls;
  for (const Tile& tile : table()) calls.push_back(call_with({tile}));
  if (calls.empty()) calls.push_back(call_with({}));
  const auto saved = static_cast<int32_t>(edges().size());
  for (Call& call : calls) {
    if (has_input()) call.forward = call.backward = {{EdgeUse::kInput}};
    for (int32_t edge = 0; edge < saved; ++edge) {
      call.forward.push_back({edge, Access::kWrite, true});
      call.backward.push_back({edge});
    }
    call.forward.push_back(
        {EdgeUse::kOutput, &call == calls.data() ? Access::kWrite : Access::kUpdate});
    call.backward.push_back({EdgeUse::kGradient, has_input() ? Access::kUpdate : Access::kRead});
  }
  return calls;
}

}  // namespace headrace
