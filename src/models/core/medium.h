#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace headrace {

enum class Modality : uint8_t { kImage, kAudio, kText };
inline constexpr size_t kModalityCount = 3;

const char* name_of(Modality modality);

// All of a Medium but its content, as plain bytes.
struct MediumFacts {
  Modality modality = Modality::kImage;
  // In pixels. Sound is one row of samples at 16 kHz, and a text one of token ids.
  int64_t height = 0;
  int64_t width = 0;
  // A cryptographic hash of all that decides its content. The KV cache goes by it.
  std::array<char, 16> digest{};
  int64_t first_token = 0;  // Of those that its features replace.
  // Of each colour, from 0 to 1.
  std::array<float, 3> mean{};
  std::array<float, 3> deviation{1, 1, 1};
  int64_t number = 0;  // In training. Equal media share one, and they count up from 0.

  // The rest is filled in by place_media.
  int64_t grid_height = 0;  // In patches, or frames.
  int64_t grid_width = 0;
  int64_t rows = 0;    // In its encoder.
  int64_t tokens = 0;  // In the language model. None if that attends to the rows instead.
  // If the language model's rope sees those tokens as a grid, its width.
  int64_t token_columns = 0;
  bool is_bidirectional = false;  // Its tokens see each other.

  int64_t end_token() const { return first_token + tokens; }
  int64_t content_bytes() const { return height * width * (modality == Modality::kImage ? 3 : 4); }
};

// uint8 [height, width, 3], fp32 samples, or int32 ids.
using MediumContent = std::shared_ptr<const std::string>;
// For a medium that has a number in place of its content.
using MediaLoader = std::function<MediumContent(int64_t number)>;

// One input of an encoder: an image or a tile of one, up to 30 s of sound, or a text to embed.
struct Medium : MediumFacts {
  MediumContent content;
};

// What media change for some tokens, which may be of several sequences.
struct MediaTokens {
  // The tokens that are replaced, and the rows of features that replace them.
  struct Splice {
    std::vector<int64_t> tokens;
    std::vector<int64_t> features;
  };

  std::array<Splice, kModalityCount> splices;
  // For a rope with axes: each token's time, height and width. Empty if all are its position.
  std::vector<int64_t> grid_positions;
  // For cross-attention in training: as Sequences takes them.
  std::vector<int64_t> starts;
  std::vector<int64_t> key_starts;
};

// Adds those of the tokens from `begin` up to `end` of a sequence with these media.
void append_grid_positions(std::span<const Medium> media, int64_t begin, int64_t end,
                           std::vector<int64_t>& positions);

}  // namespace headrace
