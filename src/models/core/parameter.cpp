#include "models/core/parameter.h"

#include "base/error.h"
#include "base/sizes.h"
#include "ops/linear/panels.h"
#include "ops/linear/quantised.h"

namespace headrace {
namespace {

Quantisation form_of(const Parameter& matrix, DType precision) {
  return {matrix.format, matrix.outputs(), matrix.inputs(), precision, matrix.grouping};
}

}  // namespace

Shape Parameter::tensor_shape() const {
  if (file_shape) return *file_shape;
  Shape whole = shape;
  if (storage_of(format) == Storage::kRows) {
    whole = {shape[0], shape[1] / kGroupDepth, kGroupDepth / 2};
  }
  if (stacked) whole.insert(whole.begin(), 0);
  whole[0] = stacked ? tensor_rows / shape[0] : tensor_rows;
  return whole;
}

std::string Parameter::label() const {
  if (stacked) return fmt::format("{}[{}]", name, first_row / shape[0]);
  if (shape[0] == tensor_rows) return name;
  return fmt::format("{}[{}:{}]", name, first_row, first_row + shape[0]);
}

int64_t Parameter::bytes(DType precision) const {
  return is_quantised() ? bytes_of(form_of(*this, precision)) : size() * size_of(precision);
}

int64_t Parameter::bytes_in_panels(DType precision) const {
  if (is_grouped(format)) return Packing(form_of(*this, precision)).end;
  return padded_for_panels(outputs()) * padded_for_panels(inputs()) * size_of(precision);
}

// Codes are copied as they come. Values are quantised by whole panels.
int64_t Parameter::slice_bytes(int64_t values) const {
  if (is_stored_quantised) return std::min(stored_bytes(), values);
  if (is_quantised()) values = transposed ? size() : round_up(values, kPanelColumns * inputs());
  return std::min(size(), values) * size_of(stored_type());
}

int64_t count_values(std::span<const Parameter> parameters) {
  int64_t count = 0;
  for (const Parameter& parameter : parameters) {
    count += storage_of(parameter.format) == Storage::kRowScales ? 0 : parameter.size();
  }
  return count;
}

Weight view_weight(const Parameter& parameter, std::span<std::byte> bytes, DType precision,
                   c10::Device device, WeightLayout layout) {
  const int64_t out = parameter.outputs();
  const int64_t in = parameter.inputs();
  if (parameter.is_quantised()) {
    Quantisation form = form_of(parameter, precision);
    form.grouping.is_packed = layout == WeightLayout::kPacked;
    return {.value = view_memory(bytes.data(), std::ssize(bytes), at::kByte, device),
            .quantised = form};
  }
  if (layout == WeightLayout::kPacked) {
    return {.value = view_bytes(bytes, shape_in_panels(out, in, scalar_type(precision)), precision,
                                device),
            .in_panels = {{out, in}}};
  }
  if (layout == WeightLayout::kAsInFile && parameter.rounds_in_file(precision)) {
    return {.value = view_bytes(bytes, parameter.shape, DType::kF16, device),
            .quantised = {{WeightFormat::kFp16, out, in, precision}}};
  }
  return {view_bytes(bytes, parameter.shape, precision, device), parameter.transposed};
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
