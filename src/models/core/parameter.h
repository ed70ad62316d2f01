#pragma once

#include <array>
#include <functional>
#include <optional>

#include "formats/safetensors.h"
#include "ops/linear/weight.h"

namespace headrace {

// Codes, zeros, the inputs' groups and scales.
inline constexpr int32_t kMaxFilePieces = 4;

// What a recipe freezes, adapts or trains as one.
enum class Part : uint8_t { kEncoder, kProjector, kLanguageModel };
inline constexpr std::array kParts = {Part::kEncoder, Part::kProjector, Part::kLanguageModel};

inline const char* name_of(Part part) {
  return std::array{"encoder", "projector", "llm"}[static_cast<size_t>(part)];
}

// A tensor of the checkpoint, or one tile of it, or one of the experts that are stacked in it.
struct Parameter {
  std::string name;  // As Transformers saves the tensor.
  Shape shape;
  bool transposed = false;  // A projection stored as [in, out].
  int64_t first_row = 0;
  int64_t tensor_rows = 0;
  StoredTensor source;  // Of these rows alone. Set by attach_weights.
  // For one that no file holds: fills in its starting values, from the given one on.
  std::function<void(int64_t, std::span<float>)> initialise;
  // The tensor has one more dimension, in front. The rows are counted through both.
  bool stacked = false;

  bool may_be_quantised = false;  // Only `linear` and `embed` read it, and it is large.
  bool is_delicate = false;       // It is among those that suffer most from few bits.
  WeightFormat format = WeightFormat::kPlain;  // As operations get it.
  bool is_stored_quantised = false;            // Its file has that format.
  Grouping grouping;                           // In a pre-quantised checkpoint's format.
  bool may_round_in_use = false;               // If it is fp16, bf16 needs no converted copy of it.
  // Where its tensor has another shape than operations see, such as a convolution's.
  std::optional<Shape> file_shape;
  Part part = Part::kLanguageModel;
  bool is_frozen = false;
  bool is_constant = false;  // No recipe trains it.
  bool takes_lora = true;    // If it is a matrix.

  // A plan for a config alone takes the usual type.
  DType stored_type() const {
    return initialise ? DType::kF32 : source.dtype.value_or(DType::kBF16);
  }
  int64_t size() const { return element_count(shape); }
  Shape tensor_shape() const;
  // The name, and for a tile its rows.
  std::string label() const;

  bool is_quantised() const { return format != WeightFormat::kPlain; }
  // Of a matrix.
  int64_t outputs() const { return shape[transposed ? 1 : 0]; }
  int64_t inputs() const { return size() / outputs(); }
  // As operations get it, and in its file.
  int64_t bytes(DType precision) const;
  int64_t stored_bytes() const {
    return is_stored_quantised ? bytes({}) : size() * size_of(stored_type());
  }
  bool is_stored_as_used(DType precision) const {
    return is_quantised() ? is_stored_quantised : stored_type() == precision;
  }
  bool can_stay_in_file(DType precision) const {
    return is_stored_as_used(precision) || rounds_in_file(precision);
  }
  bool rounds_in_file(DType precision) const {
    return may_round_in_use && !is_quantised() && stored_type() == DType::kF16 &&
           precision == DType::kBF16;
  }
  // The most ranges of files that its source is joined from.
  int32_t file_pieces() const { return is_grouped(format) ? kMaxFilePieces : 1; }
  // Whether a CPU's kernels have a faster layout for it, and the bytes of that.
  bool has_panels(DType precision) const {
    return !is_quantised() || (is_grouped(format) && precision == DType::kBF16);
  }
  int64_t bytes_in_panels(DType precision) const;
  // The bytes of a slice of its file that has about this many values, and can be loaded alone.
  int64_t slice_bytes(int64_t values) const;
};

int64_t count_values(std::span<const Parameter> parameters);

// How a parameter's bytes lie.
enum class WeightLayout : uint8_t { kAsUsed, kAsInFile, kPacked };

// The handle of a parameter whose bytes lie there.
Weight view_weight(const Parameter& parameter, std::span<std::byte> bytes, DType precision,
                   c10::Device device, WeightLayout layout);

// For a quantised parameter: where the slice of its file that starts at this byte goes, and so
// where the one before it ends.
int64_t quantised_offset(const Parameter& parameter, int64_t source_offset);
// Fills the start of `to` from a slice of its file, on the host.
void load_quantised(const Parameter& parameter, std::span<std::byte> slice,
                    std::span<std::byte> to);

}  // namespace headrace
