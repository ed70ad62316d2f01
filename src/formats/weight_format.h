#pragma once

#include <type_traits>
#include <vector>

#include "formats/panels.h"

// The descriptors of the weight formats. Sizes follow from a descriptor, and so does the choice of
// kernel. Each device has a codec for each format: kernels/cpu/matmul/codecs.h and
// kernels/cuda/matmul/quantised.h for those in slabs.
namespace headrace {

enum class WeightFormat : uint8_t {
  kPlain,
  kInt8,
  kFp6,
  kInt4,
  kMxfp4,
  kMxfp4Scales,  // The tensor that goes with one of MXFP4.
  kFp8,
  kAwq,
  kGptq,
  kFp16,  // Values that are used where they lie in a file, and rounded to bf16 at each use.
};

inline constexpr int kWeightFormatCount = static_cast<int>(WeightFormat::kFp16) + 1;

// How a format's codes and scales lie in memory. Formats that are stored alike share their kernels.
enum class Storage : uint8_t {
  kValues,
  // formats/slabs.h has these.
  kSlabs,      // Headrace's own, which it can make from values.
  kRows,       // Rows of codes, whose scales are another parameter.
  kRowScales,  // That parameter.
  // formats/groups.h has these.
  kBlocks,   // A byte for each code, and a scale for each block.
  kNibbles,  // Words of eight codes, with a zero point and a scale for each group.
};

struct FormatDescriptor {
  const char* name;  // In options, messages and stored files.
  Storage storage = Storage::kValues;
  int code_bits = 0;
  int fraction_bits = 0;   // Of a code that is a float, and 0 for an integer.
  int8_t levels[16] = {};  // Or what each code stands for, in rising order.
  // That the tensors which suffer most are kept in instead, unless it is plain.
  WeightFormat finer = WeightFormat::kPlain;

  HEADRACE_ANYWHERE constexpr bool has_levels() const { return levels[0] != 0; }
};

HEADRACE_ANYWHERE constexpr FormatDescriptor describe(WeightFormat format) {
  // clang-format off
  switch (format) {
    case WeightFormat::kPlain:       break;
    case WeightFormat::kInt8:        return {"int8",         Storage::kSlabs,     8};
    case WeightFormat::kFp6:         return {"fp6",          Storage::kSlabs,     6, 3};
    // Lloyd's levels for groups of trained weights, whose scale may have either sign.
    case WeightFormat::kInt4:        return {"int4",         Storage::kSlabs,     4, 0,
        {-64, -47, -36, -28, -21, -14, -8, -3, 2, 8, 14, 20, 27, 35, 45, 56}, WeightFormat::kFp6};
    case WeightFormat::kMxfp4:       return {"mxfp4",        Storage::kRows,      4, 1};
    case WeightFormat::kMxfp4Scales: return {"mxfp4 scales", Storage::kRowScales, 8};
    case WeightFormat::kFp8:         return {"fp8",          Storage::kBlocks,    8, 3};
    case WeightFormat::kAwq:         return {"awq",          Storage::kNibbles,   4};
    case WeightFormat::kGptq:        return {"gptq",         Storage::kNibbles,   4};
    case WeightFormat::kFp16:        return {"fp16"};
  }
  // clang-format on
  return {"plain"};
}

HEADRACE_ANYWHERE constexpr Storage storage_of(WeightFormat format) {
  return describe(format).storage;
}

inline const char* name_of(WeightFormat format) { return describe(format).name; }

inline std::vector<WeightFormat> formats_in(std::initializer_list<Storage> storages) {
  std::vector<WeightFormat> formats;
  for (const Storage storage : storages) {
    for (uint8_t index = 0; index < kWeightFormatCount; ++index) {
      if (storage_of(WeightFormat{index}) == storage) formats.push_back(WeightFormat{index});
    }
  }
  return formats;
}

// Calls body<format>(), which is compiled for each format that has one of `Storages`.
template <Storage... Storages, class Body, uint8_t Index = 0>
void with_format(WeightFormat format, const Body& body,
                 std::integral_constant<uint8_t, Index> /*first*/ = {}) {
  constexpr WeightFormat kFormat{Index};
  if constexpr (((storage_of(kFormat) == Storages) || ...)) {
    if (format == kFormat) body.template operator()<kFormat>();
  }
  if constexpr (Index + 1 < kWeightFormatCount) {
    with_format<Storages...>(format, body, std::integral_constant<uint8_t, Index + 1>());
  }
}

// GPTQ's first format stores each zero point less one. Writers differ where a zero point is 0.
enum class ZeroOffset : uint8_t {
  kNone,
  kEach,  // It wraps round to 15.
  kWord,  // It also borrows from the next in its word.
};

// Of the formats in formats/groups.h.
struct Grouping {
  // The inputs and the outputs that share a scale. The first is a multiple of kGroupDepth.
  int32_t depth = 0;
  int32_t rows = 1;
  DType scale_type = DType::kF16;
  ZeroOffset zero_offset = ZeroOffset::kNone;
  bool is_reordered = false;  // A group's inputs are not neighbours.
  bool is_packed = false;
};

// What a weight's bytes stand for.
struct Quantisation {
  WeightFormat format = {};
  int64_t rows = 0;  // Its outputs.
  int64_t cols = 0;
  DType precision = DType::kBF16;  // That it is widened to.
  Grouping grouping;
};

struct QuantisedMatrix : Quantisation {
  uint8_t* data = nullptr;
  const uint8_t* scales = nullptr;  // For Storage::kRows.
};

}  // namespace headrace
