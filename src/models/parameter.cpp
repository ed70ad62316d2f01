#include "models/parameter.h"

#include "base/error.h"
#include "base/sizes.h"
#include "ops/quantised.h"

namespace headrace {

Shape Parameter::tensor_shape() const {
  Shape whole = shape;
  whole[0] = tensor_rows;
  return whole;
}

std::string Parameter::label() const {
  if (shape[0] == tensor_rows) return name;
  return fmt::format("{}[{}:{}]", name, first_row, first_row + shape[0]);
}

int64_t Parameter::bytes(DType precision) const {
  return is_quantised() ? quantised_bytes(format, outputs(), inputs())
                        : size() * size_of(precision);
}

// Codes are copied as they come. Values are quantised by whole strips.
int64_t Parameter::slice_bytes(int64_t values) const {
  if (is_stored_quantised) return std::min(stored_bytes(), values);
  if (is_quantised()) values = transposed ? size() : round_up(values, kStripColumns * inputs());
  return std::min(size(), values) * size_of(stored_type());
}

int64_t count_values(std::span<const Parameter> parameters) {
  int64_t count = 0;
  for (const Parameter& parameter : parameters) {
    count += parameter.format == WeightFormat::kMxfp4Scales ? 0 : parameter.size();
  }
  return count;
}

Weight view_weight(const Parameter& parameter, std::span<std::byte> bytes, DType precision,
                   c10::Device device) {
  if (!parameter.is_quantised()) {
    return {view_bytes(bytes, parameter.shape, precision, device), parameter.transposed};
  }
  return {.value = view_memory(bytes.data(), std::ssize(bytes), at::kByte, device),
          .quantised = {{parameter.format, parameter.outputs(), parameter.inputs(), precision}}};
}

int64_t quantised_offset(const Parameter& parameter, int64_t source_offset) {
  if (parameter.is_stored_quantised) return source_offset;
  const int64_t rows = source_offset / size_of(parameter.stored_type()) / parameter.inputs();
  return quantised_bytes(parameter.format, rows, parameter.inputs());
}

void load_quantised(const Parameter& parameter, std::span<std::byte> slice,
                    std::span<std::byte> to) {
  const int64_t bytes = quantised_offset(parameter, std::ssize(slice));
  HEADRACE_CHECK(bytes <= std::ssize(to), "load_quantised: a slice of {} does not fit",
                 parameter.label());
  if (parameter.is_stored_quantised) {
    std::ranges::copy(slice, to.begin());
    return;
  }
  const Tensor values = view_bytes(slice, {-1, parameter.shape.back()}, parameter.stored_type());
  quantise(parameter.transposed ? values.t() : values, parameter.format,
           view_memory(to.data(), bytes, at::kByte, c10::kCPU));
}

}  // namespace headrace
