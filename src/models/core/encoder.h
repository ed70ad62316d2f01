#pragma once

#include <span>
#include <string>
#include <vector>

#include "models/core/call.h"
#include "models/core/medium.h"
#include "models/core/rope_config.h"

namespace headrace {

// How an encoder cuts a medium into rows, and how many tokens it makes of those.
struct Geometry {
  int64_t patch = 1;       // A row's side in pixels, or its samples.
  int64_t multiple = 1;    // Of an image's sides, in pixels.
  int64_t size = 0;        // If not 0, an image's sides, or the samples that sound is padded to.
  int64_t merge = 0;       // So many rows, along each side, make a token. With 0, it makes none.
  int64_t extra_rows = 0;  // In front, such as a class token.
  int64_t max_rows = 0;
  int64_t least_rows = max_rows;  // That even the smallest plan takes.
};

// The stages that turn media of one modality into features. They come before the language model's.
struct Encoder {
  Modality modality = Modality::kImage;
  std::string family;
  Geometry geometry;
  std::vector<Rope> ropes;  // Their axes are a patch's row and column.
  int64_t first_position = 0;
  bool has_grid_positions = false;  // Both are as for a Medium.
  bool is_bidirectional = false;

  // The first takes a medium's content, and has no parameters.
  int32_t first_stage = 0;
  int32_t projector_stage = 0;
  int32_t end_stage = 0;
  std::vector<RowForm> outputs;  // Of each.
  BypassId features = 0;         // The last one's output.

  bool has_stage(int32_t stage) const { return stage >= first_stage && stage < end_stage; }
  // The language model has cross-attention to its rows.
  bool is_attended() const { return geometry.merge == 0 && modality != Modality::kText; }
  RowKind row_kind() const;
  RowKind token_kind() const;
  // The most tokens that a medium of so many rows has.
  int64_t most_tokens(int64_t rows) const;
  // Fills in the rest of a medium. Throws InputError for a size that it cannot take.
  void measure(Medium& medium) const;
};

// Null if there is none.
const Encoder* find_encoder(std::span<const Encoder> encoders, Modality modality);
// Measures the media of a sequence of so many tokens. Throws InputError unless each has an encoder
// and its own run of those tokens, in order. `refusal` says why an encoder is missing, if it knows.
void place_media(std::span<const Encoder> encoders, std::span<Medium> media, int64_t length,
                 const std::string& refusal = "");
// Cuts media of one encoder into groups of up to so many rows, and their usual number of tokens.
// One that is larger is a group alone.
std::vector<std::span<const Medium>> group_media(const Encoder& encoder,
                                                 std::span<const Medium> media, int64_t rows);
// Of that kind. They are none if it belongs to another modality.
int64_t rows_in(const MediumFacts& medium, RowKind kind);
int64_t rows_in(std::span<const Medium> media, RowKind kind);

}  // namespace headrace
