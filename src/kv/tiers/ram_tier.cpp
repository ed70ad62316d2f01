#include "kv/tiers/ram_tier.h"

#include <algorithm>

namespace headrace {

void RamTier::copy(std::span<BlockMove> moves, int64_t first_layer, int64_t end_layer, bool up,
                   Done done) {
  const auto start = [&](std::span<BlockMove> run, int64_t layer, Done ended) {
    std::byte* on_device = above_.at(layer, run[0].above);
    std::byte* in_ram = own_.at(layer, run[0].slot);
    Copy copy{up ? on_device : in_ram, up ? in_ram : on_device,
              std::ssize(run) * own_.group.layer_bytes, nullptr,
              [run, ended = std::move(ended)](const std::exception_ptr& error) {
                if (error) std::ranges::for_each(run, &BlockMove::fail);
                ended();
              }};
    up ? device_.upload(std::move(copy)) : device_.download(std::move(copy));
  };
  for_each_run(moves, first_layer, end_layer, own_.slots, std::move(done), start);
}

}  // namespace headrace
