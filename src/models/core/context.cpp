#include "models/core/context.h"

#include <numeric>

#include <cstring>

#include "base/error.h"
#include "ops/attention/rope.h"

namespace headrace {
namespace {

std::vector<int64_t> starts_of(std::span<const Medium> media, RowKind kind) {
  std::vector<int64_t> starts{0};
  for (const Medium& medium : media) starts.push_back(starts.back() + rows_in(medium, kind));
  return starts;
}

// Only a text's rows have ids.
std::vector<int64_t> ids_of_media(std::span<const Medium> media, RowKind kind) {
  std::vector<int64_t> ids;
  for (const Medium& medium : media) {
    std::vector<int32_t> own(rows_in(medium, kind));
    if (medium.modality == Modality::kText) {
      std::memcpy(own.data(), medium.content->data(), medium.content_bytes());
    }
    ids.insert(ids.end(), own.begin(), own.end());
  }
  return ids;
}

std::span<const Rope> ropes_of(const Encoder& encoder, RowKind kind) {
  return std::span(encoder.ropes).first(kind == encoder.row_kind() ? encoder.ropes.size() : 0);
}

MediaTokens grids_of(std::span<const Medium> media, std::span<const Rope> ropes) {
  MediaTokens grids;
  for (const Medium& medium : media.first(ropes.empty() ? 0 : media.size())) {
    for (int64_t row = 0; row < medium.rows; ++row) {
      grids.grid_positions.insert(grids.grid_positions.end(),
                                  {row / medium.grid_width, row % medium.grid_width});
    }
  }
  return grids;
}

}  // namespace

std::vector<int64_t> restarting_positions(const std::vector<int64_t>& starts, int64_t first) {
  std::vector<int64_t> positions(starts.back());
  for (size_t i = 1; i < starts.size(); ++i) {
    std::iota(positions.begin() + starts[i - 1], positions.begin() + starts[i], first);
  }
  return positions;
}

Context::Context(std::span<const int64_t> ids, std::span<const int64_t> positions,
                 std::span<const Rope> ropes, c10::Device device, const MediaTokens& media)
    : ids_(ids, device), positions_(to_tensor(positions, device)) {
  if (ropes.empty()) learned_positions_.emplace(positions, device);
  const Tensor places = media.grid_positions.empty()
                            ? positions_
                            : to_tensor(media.grid_positions, device).view({std::ssize(ids), -1});
  for (const Rope& own : ropes) {
    rope_tables_.push_back(rope_table(places, own.frequencies, own.factor, own.axes));
  }
  for (size_t modality = 0; modality < kModalityCount; ++modality) {
    const auto& [tokens, features] = media.splices[modality];
    if (!tokens.empty()) {
      splices_[modality] = {to_tensor(tokens, device), to_tensor(features, device)};
    }
  }
  if (!media.starts.empty()) across_.emplace(media.starts, media.key_starts, device);
}

const Sequences& Context::across() const {
  if (!across_) fail("cross-attention has no encoder's rows");
  return *across_;
}

PackedContext::PackedContext(std::span<const int64_t> ids, std::vector<int64_t> starts,
                             std::span<const Rope> ropes, c10::Device device,
                             const MediaTokens& media, std::vector<int64_t> last_keys,
                             int64_t first_position)
    : Context(ids, restarting_positions(starts, first_position), ropes, device, media),
      sequences_(std::move(starts), device, std::move(last_keys)),
      scans_(sequences_.starts(), device) {}

MediaContext::MediaContext(const Encoder& encoder, std::span<const Medium> media, RowKind kind,
                           c10::Device device, const MediaLoader* load)
    : PackedContext(ids_of_media(media, kind), starts_of(media, kind), ropes_of(encoder, kind),
                    device, grids_of(media, ropes_of(encoder, kind)), {}, encoder.first_position),
      media_(media),
      load_(load) {}

MediumContent MediaContext::content_of(const Medium& medium) const {
  MediumContent content =
      medium.content || load_ == nullptr ? medium.content : (*load_)(medium.number);
  HEADRACE_CHECK(content && std::ssize(*content) == medium.content_bytes(),
                 "the content of an {} input is missing, or has another size",
                 name_of(medium.modality));
  return content;
}

CachedContext::CachedContext(const CachedTokens& tokens, std::span<const Rope> ropes,
                             c10::Device device)
    : Context(tokens.ids, tokens.positions, ropes, device, tokens.media),
      scans_(tokens.routes, device) {
  for (const std::vector<TokenRun>& runs : tokens.runs) rows_.emplace_back(runs, device);
}

void CachedContext::attend_backward(const AttentionShape& /*shape*/, const Qkv& /*qkv*/,
                                    const Attended& /*attended*/, const Tensor& /*d_out*/,
                                    const Qkv& /*d_qkv*/) const {
  fail("no gradient flows through the KV cache");
}

}  // namespace headrace
