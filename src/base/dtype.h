#pragma once

#include <cstdint>

namespace headrace {

// The types of weights and activations. fp16 occurs only in source files.
enum class DType : uint8_t { kF32, kBF16, kF16 };

constexpr int64_t size_of(DType dtype) { return dtype == DType::kF32 ? 4 : 2; }

}  // namespace headrace
