#include "train/data/batch_media.h"

#include <algorithm>
#include <numeric>

namespace headrace {

void BatchMedia::add(const Model& model, std::span<const Medium> own, int64_t start, int64_t length,
                     int64_t begin, int64_t end) {
  if (model.encoders.empty()) return;
  const int64_t first = std::clamp<int64_t>(begin - start, 0, length);
  const int64_t last = std::clamp<int64_t>(end - start, 0, length);
  if (!model.ropes.empty() && !model.ropes[0].axes.empty()) {
    append_grid_positions(own, first, last, tokens.grid_positions);
  }
  last_keys.resize(start + length);
  std::iota(last_keys.begin() + start, last_keys.end(), 0);

  for (const Medium& medium : own) {
    if (medium.is_bidirectional) {
      std::fill_n(last_keys.begin() + start + medium.first_token, medium.tokens,
                  medium.end_token() - 1);
    }
    const int64_t from = std::max(first, medium.first_token);
    const int64_t to = std::min(last, medium.end_token());
    if (medium.tokens > 0 ? from >= to : first == last) continue;
    const auto modality = static_cast<size_t>(medium.modality);
    media[modality].push_back(medium);
    for (int64_t token = from; token < to; ++token) {
      tokens.splices[modality].tokens.push_back(start + token - begin);
      tokens.splices[modality].features.push_back(features_[modality] + token - medium.first_token);
    }
    features_[modality] += medium.tokens;
  }

  const Encoder* attended = model.attended_encoder();
  if (attended == nullptr || first == last) return;
  if (tokens.starts.empty()) tokens.starts = tokens.key_starts = {0};
  tokens.starts.push_back(tokens.starts.back() + last - first);
  tokens.key_starts.push_back(tokens.key_starts.back() + rows_in(own, attended->row_kind()));
}

void BatchMedia::finish(const Model& model, const StepShape& shape, c10::Device device,
                        const MediaLoader* load) {
  // Without them, a card's attention can take its quickest way.
  const auto sees_next = [](int64_t own, int64_t next) { return own == next && own > 0; };
  if (std::ranges::adjacent_find(last_keys, sees_next) == last_keys.end()) last_keys.clear();
  for (const Encoder& encoder : model.encoders) {
    const auto modality = static_cast<size_t>(encoder.modality);
    for (const std::span<const Medium> own :
         group_media(encoder, media[modality], shape.group_rows(encoder))) {
      const auto context = [&](RowKind kind) {
        return std::make_unique<MediaContext>(encoder, own, kind, device, load);
      };
      groups[modality].push_back({own, context(encoder.row_kind()),
                                  encoder.is_attended() ? nullptr : context(encoder.token_kind())});
    }
  }
}

int64_t BatchMedia::rows(RowKind kind) const {
  int64_t count = 0;
  for (const std::vector<Medium>& own : media) count += rows_in(own, kind);
  return count;
}

}  // namespace headrace
