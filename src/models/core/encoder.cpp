#include "models/core/encoder.h"

#include <algorithm>

#include "base/error.h"
#include "base/sizes.h"

namespace headrace {
namespace {

constexpr int64_t kMaxSide = int64_t{1} << 24;

// By modality. A model that embeds texts has no other tokens.
constexpr std::array kRowKinds = {RowKind::kPatches, RowKind::kFrames, RowKind::kTokens};
constexpr std::array kTokenKinds = {RowKind::kImageTokens, RowKind::kAudioTokens, RowKind::kTokens};

}  // namespace

RowKind Encoder::row_kind() const { return kRowKinds[static_cast<size_t>(modality)]; }
RowKind Encoder::token_kind() const { return kTokenKinds[static_cast<size_t>(modality)]; }

int64_t rows_in(const MediumFacts& medium, RowKind kind) {
  const auto modality = static_cast<size_t>(medium.modality);
  if (kind == kRowKinds[modality]) return medium.rows;
  return kind == kTokenKinds[modality] ? medium.tokens : 0;
}

int64_t rows_in(std::span<const Medium> media, RowKind kind) {
  int64_t rows = 0;
  for (const Medium& medium : media) rows += rows_in(medium, kind);
  return rows;
}

std::vector<std::span<const Medium>> group_media(const Encoder& encoder,
                                                 std::span<const Medium> media, int64_t rows) {
  std::vector<std::span<const Medium>> groups;
  while (!media.empty()) {
    size_t count = 1;
    for (int64_t own = media[0].rows, tokens = media[0].tokens; count < media.size(); ++count) {
      own += media[count].rows;
      tokens += media[count].tokens;
      if (own > rows || tokens > encoder.most_tokens(rows)) break;
    }
    groups.push_back(media.first(count));
    media = media.subspan(count);
  }
  return groups;
}

int64_t Encoder::most_tokens(int64_t rows) const {
  const int64_t merge = geometry.merge;
  if (merge == 0) return 0;
  const bool has_whole_squares = geometry.multiple % (geometry.patch * merge) == 0;
  return ceil_div(rows, modality == Modality::kImage && has_whole_squares ? merge * merge : merge);
}

void Encoder::measure(Medium& medium) const {
  const auto& [patch, multiple, size, merge, extra_rows, max_rows, least_rows] = geometry;
  const int64_t height = medium.height;
  const int64_t width = medium.width;
  if (std::min(height, width) < 1 || std::max(height, width) > kMaxSide) {
    refuse("an {} input is empty, or far too large", name_of(modality));
  }
  if (modality == Modality::kImage) {
    if (size > 0 ? height != size || width != size
                 : height % multiple != 0 || width % multiple != 0) {
      refuse("an image has {}x{} pixels, but the encoder takes sides of {}{}", width, height,
             size > 0 ? "" : "a multiple of ", size > 0 ? size : multiple);
    }
    medium.grid_height = height / patch;
    medium.grid_width = width / patch;
  } else {
    if (height != 1) refuse("an {} input must be one row", name_of(modality));
    medium.grid_height = 1;
    medium.grid_width = ceil_div(std::max(width, size), patch);
  }
  medium.rows = extra_rows + medium.grid_height * medium.grid_width;
  if (medium.rows > max_rows) {
    refuse("an {} input makes {} rows, but the encoder takes {}", name_of(modality), medium.rows,
           max_rows);
  }
  const int64_t columns = merge > 0 ? ceil_div(medium.grid_width, merge) : 0;
  medium.tokens = columns * ceil_div(medium.grid_height, std::max<int64_t>(merge, 1));
  medium.token_columns = has_grid_positions ? columns : 0;
  medium.is_bidirectional = is_bidirectional;
  if (medium.tokens == 0) medium.first_token = 0;
  if (medium.content && std::ssize(*medium.content) != medium.content_bytes()) {
    refuse("an {} input has {} bytes, but its size implies {}", name_of(modality),
           medium.content->size(), medium.content_bytes());
  }
}

const Encoder* find_encoder(std::span<const Encoder> encoders, Modality modality) {
  const auto found = std::ranges::find(encoders, modality, &Encoder::modality);
  return found != encoders.end() ? &*found : nullptr;
}

void place_media(std::span<const Encoder> encoders, std::span<Medium> media, int64_t length,
                 const std::string& refusal) {
  if (std::ranges::any_of(encoders, &Encoder::is_attended) && media.size() != 1) {
    refuse("this model needs one clip of audio with each text, but got {}", media.size());
  }
  int64_t free_token = 0;
  for (Medium& medium : media) {
    const Encoder* encoder = find_encoder(encoders, medium.modality);
    if (encoder == nullptr) {
      refuse("this model takes no {}{}", name_of(medium.modality),
             refusal.empty() ? "" : ": " + refusal);
    }
    encoder->measure(medium);
    if (medium.first_token < free_token || medium.first_token > length - medium.tokens) {
      refuse("the {} tokens of an {} input, from token {} on, overlap another's or pass the end",
             medium.tokens, name_of(medium.modality), medium.first_token);
    }
    free_token = medium.end_token();
  }
}

}  // namespace headrace
