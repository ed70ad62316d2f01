#include "kv/layer_spill.h"

#include "base/sizes.h"

namespace headrace {
namespace {

// Moving this much that is not needed takes less time than starting another copy.
constexpr int64_t kBridgedBytes = 256 * kKiB;

}  // namespace

LayerSpill::~LayerSpill() {
  for (const std::future<void>& copy : copies_) copy.wait();
}

std::vector<LayerSpill::Range> LayerSpill::ranges_of(const std::vector<bool>& slots) const {
  std::vector<Range> ranges;
  for (Slot slot = 0; slot < std::ssize(slots); ++slot) {
    if (!slots[slot]) continue;
    if (ranges.empty() || (slot - ranges.back().end) * ring_.group.layer_bytes > kBridgedBytes) {
      ranges.push_back({slot});
    }
    ranges.back().end = slot + 1;
  }
  return ranges;
}

void LayerSpill::begin(std::span<const TokenRun> runs) {
  std::vector<bool> written(ring_.slots);
  std::vector<bool> fresh(ring_.slots);  // This step writes their first token.
  for (const TokenRun& run : runs) {
    const int64_t first = std::max(run.position, run.stored);
    const int64_t end = run.position + run.tokens;
    for (int64_t block = first / kBlockTokens; block * kBlockTokens < end; ++block) {
      written[run.blocks[block]] = true;
      fresh[run.blocks[block]] = block * kBlockTokens >= first || run.lender >= 0;
    }
  }
  written_ = ranges_of(written);
  // What goes back only to bridge a gap must have come up, too.
  std::vector<bool> read(ring_.slots);
  for (const Range& range : written_) {
    for (Slot slot = range.first; slot < range.end; ++slot) read[slot] = !fresh[slot];
  }
  for (const TokenRun& run : runs) {
    for (const Slot slot : run.blocks.first(ceil_div(run.position, kBlockTokens))) {
      if (slot >= 0) read[slot] = !fresh[slot];
    }
    if (run.lender >= 0) read[run.lender] = !fresh[run.lender];
  }
  read_ = ranges_of(read);
  ready_.assign(home_.layers, nullptr);
  for (int64_t layer = 0; layer < ring_.layers; ++layer) ready_[layer] = copy(layer, true, nullptr);
}

void LayerSpill::await(int64_t layer) {
  if (layer > 0) {
    const EventPtr left = copy(layer - 1, false, device_.record());
    const int64_t next = layer - 1 + ring_.layers;
    if (next < home_.layers) ready_[next] = copy(next, true, left);
  }
  device_.wait_for(ready_[layer]);
}

void LayerSpill::finish() {
  copy(home_.layers - 1, false, device_.record());
  for (const std::future<void>& copy : copies_) copy.wait();
  for (std::future<void>& copy : std::exchange(copies_, {})) copy.get();
}

EventPtr LayerSpill::copy(int64_t layer, bool up, EventPtr after) {
  EventPtr end = after;
  for (const Range& range : up ? read_ : written_) {
    std::byte* on_device = ring_.at(layer, range.first);
    std::byte* in_ram = home_.at(layer, range.first);
    const auto ended = std::make_shared<std::promise<void>>();
    copies_.push_back(ended->get_future());
    Copy copy{up ? on_device : in_ram, up ? in_ram : on_device,
              (range.end - range.first) * ring_.group.layer_bytes, std::exchange(after, nullptr),
              [ended](const std::exception_ptr& error) {
                error ? ended->set_exception(error) : ended->set_value();
              }};
    moved_bytes_ += copy.bytes;
    end = up ? device_.upload(std::move(copy)) : device_.download(std::move(copy));
  }
  return end;
}

}  // namespace headrace
