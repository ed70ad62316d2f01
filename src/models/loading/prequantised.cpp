#include "models/loading/prequantised.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "base/sizes.h"
#include "models/loading/prequantised_config.h"

namespace headrace {
namespace {

constexpr std::string_view kMatrixSuffix = ".weight";

// Whole matrices of linear modules. Writers leave the tables as they are.
std::vector<Parameter*> linear_matrices(Model& model) {
  std::vector<bool> is_tile(model.parameters.size());
  for (int32_t stage = 0; stage < model.stage_count(); ++stage) {
    for (const Tile& tile : model.stage(stage).table()) is_tile[tile.id] = true;
  }
  std::vector<Parameter*> matrices;
  for (size_t id = 0; id < is_tile.size(); ++id) {
    Parameter& parameter = model.parameters[id];
    if (!is_tile[id] && parameter.shape.size() == 2 && parameter.name.ends_with(kMatrixSuffix) &&
        parameter.shape[0] == parameter.tensor_rows &&
        (!parameter.transposed || has_nibbles(model.prequantised_format))) {
      matrices.push_back(&parameter);
    }
  }
  return matrices;
}

std::string module_name(const Parameter& matrix) {
  return matrix.name.substr(0, matrix.name.size() - kMatrixSuffix.size());
}

void give_format(const Model& model, Parameter& matrix, const std::string& source) {
  const WeightFormat format = model.prequantised_format;
  if (matrix.inputs() % 8 != 0 || (has_nibbles(format) && matrix.outputs() % 8 != 0)) {
    refuse("{}: {} has {} inputs and {} outputs, but {} needs multiples of 8", source,
           module_name(matrix), matrix.inputs(), matrix.outputs(), name_of(format));
  }
  matrix.format = format;
  matrix.is_stored_quantised = true;
  matrix.grouping = model.prequantised_grouping;
  if (matrix.grouping.depth == 0) {
    matrix.grouping.depth = static_cast<int32_t>(round_up(matrix.inputs(), kMaxPackedDepth));
  }
}

class PrequantisedReader {
 public:
  PrequantisedReader(const Model& model, StoredTensors& tensors, const std::string& source)
      : model_(model), tensors_(tensors), source_(source) {}

  // The module's name in the files, if it is quantised there.
  std::optional<std::string> find(const Parameter& matrix) const {
    std::string module = module_name(matrix);
    if (is_quantised(module)) return module;
    if (!module.starts_with(model_.name_prefix)) return std::nullopt;
    module.erase(0, model_.name_prefix.size());
    return is_quantised(module) ? std::optional(module) : std::nullopt;
  }

  void attach(Parameter& matrix, const std::string& module) {
    give_format(model_, matrix, source_);
    const int64_t in = matrix.inputs();
    const int64_t out = matrix.outputs();
    Grouping& grouping = matrix.grouping;
    const int64_t groups = ceil_div(in, grouping.depth);
    std::vector<StoredTensor> parts;
    if (!has_nibbles(matrix.format)) {
      parts = {take(module + ".weight", {"F8_E4M3"}, {out, in}),
               take(module + ".weight_scale_inv", {"F32", "BF16", "F16"},
                    {ceil_div(out, grouping.rows), groups})};
    } else {
      const bool is_awq = packs_outputs(matrix.format);
      parts = {take(module + ".qweight", {"I32"}, is_awq ? Shape{in, out / 8} : Shape{in / 8, out}),
               take(module + ".qzeros", {"I32"}, {groups, out / 8})};
      if (!is_awq && (grouping.is_reordered || tensors_.contains(module + ".g_idx"))) {
        const StoredTensor order = take(module + ".g_idx", {"I32"}, {in});
        grouping.is_reordered = is_reordered(order, module, grouping.depth);
        if (grouping.is_reordered) parts.push_back(order);
      }
      parts.push_back(take(module + ".scales", {"F16", "BF16"}, {groups, out}));
    }
    grouping.scale_type = parts.back().dtype.value_or(DType::kF16);
    matrix.source = parts[0];
    matrix.source.bytes = matrix.stored_bytes();
    for (const StoredTensor& part : parts) {
      matrix.source.pieces.push_back({part.file, part.offset, part.bytes});
    }
  }

  // AutoGPTQ once gave every module a bias.
  void drop_zero_bias(const std::string& module) {
    const auto found = tensors_.find(module + ".bias");
    if (found != tensors_.end() && is_all_zeros(found->second)) tensors_.erase(found);
  }

 private:
  bool is_quantised(const std::string& module) const {
    if (has_nibbles(model_.prequantised_format)) return tensors_.contains(module + ".qweight");
    const auto found = tensors_.find(module + ".weight");
    return found != tensors_.end() &&
           (!found->second.dtype || tensors_.contains(module + ".weight_scale_inv"));
  }

  StoredTensor take(const std::string& name, const std::vector<std::string>& types,
                    const Shape& shape) {
    const auto found = tensors_.extract(name);
    if (!found) {
      refuse("{}: tensor \"{}\" is missing, though config.json implies it", source_, name);
    }
    const StoredTensor& tensor = found.mapped();
    if (std::ranges::count(types, tensor.type_name) == 0) {
      refuse("{}: tensor \"{}\" has type {}\n  Supported: {}.", tensor.file->name(), name,
             tensor.type_name, fmt::join(types, ", "));
    }
    if (tensor.shape != shape) {
      refuse("{}: tensor \"{}\" has shape {}, but config.json implies {} in {}",
             tensor.file->name(), name, tensor.shape, shape, name_of(model_.prequantised_format));
    }
    const int64_t bytes = element_count(shape) * (tensor.type_name == "I32" ? 4 : 1);
    if (!tensor.dtype && tensor.bytes != bytes) {
      refuse("{}: tensor \"{}\" is {} {}, which takes {} bytes, but has {}", tensor.file->name(),
             name, tensor.type_name, shape, bytes, tensor.bytes);
    }
    return tensor;
  }

  // Sorted, the inputs' groups must be those of inputs in order.
  static bool is_reordered(const StoredTensor& tensor, const std::string& module, int64_t depth) {
    std::vector<int32_t> groups(tensor.shape[0]);
    tensor.file->buffered().read(tensor.offset, groups.data(), tensor.bytes);
    const bool is_sorted = std::ranges::is_sorted(groups);
    if (!is_sorted) std::ranges::sort(groups);
    for (int64_t place = 0; place < std::ssize(groups); ++place) {
      if (groups[place] == place / depth) continue;
      refuse(
          "{}: tensor \"{}.g_idx\" does not put the inputs into groups of {}, as config.json does",
          tensor.file->name(), module, depth);
    }
    return !is_sorted;
  }

  const Model& model_;
  StoredTensors& tensors_;
  const std::string& source_;
};

bool is_prequantised(const std::string& name) {
  return name.ends_with(".qweight") || name.ends_with(".weight_scale_inv");
}

// Such a folder would only be said to lack a tensor.
void refuse_unmarked(const StoredTensors& tensors, const std::string& source) {
  for (const auto& [name, tensor] : tensors) {
    if (!is_prequantised(name)) continue;
    refuse(
        "{}: tensor \"{}\" is quantised, but config.json has no \"quantization_config\"\n  Add it. "
        "Old checkpoints have its settings in quantize_config.json or quant_config.json.",
        source, name);
  }
}

}  // namespace

void apply_prequantised(const Config& config, Model& model) {
  const PrequantisedConfig quantisation = read_prequantised_config(config);
  model.prequantised_format = quantisation.format;
  model.prequantised_grouping = quantisation.grouping;
  for (const Parameter& parameter : model.parameters) {
    if (parameter.stacked && parameter.may_be_quantised && quantisation.quantises(parameter.name)) {
      config.reject("quantization_config",
                    fmt::format("Experts that are stacked in one tensor, as in {}, are not read in "
                                "{}. Use the bf16 checkpoint, with --weights.",
                                parameter.name, name_of(quantisation.format)));
    }
  }
  for (Parameter* matrix : linear_matrices(model)) {
    if (matrix->may_be_quantised && quantisation.quantises(module_name(*matrix))) {
      give_format(model, *matrix, "config.json");
    }
  }
}

bool has_prequantised(const StoredTensors& tensors) {
  return std::ranges::any_of(tensors, is_prequantised, &StoredTensors::value_type::first);
}

void attach_prequantised(Model& model, StoredTensors& tensors, const std::string& source) {
  if (model.prequantised_format == WeightFormat::kPlain) {
    refuse_unmarked(tensors, source);
    return;
  }
  std::set<std::string> names;
  for (Parameter& parameter : model.parameters) {
    names.insert(parameter.name);
    parameter.may_round_in_use = parameter.may_be_quantised && !parameter.transposed;
  }
  PrequantisedReader reader(model, tensors, source);
  for (Parameter* matrix : linear_matrices(model)) {
    if (const std::optional<std::string> module = reader.find(*matrix)) {
      reader.attach(*matrix, *module);
      if (!names.contains(module_name(*matrix) + ".bias")) reader.drop_zero_bias(*module);
    } else {
      matrix->format = model.format_for(*matrix);
      matrix->is_stored_quantised = false;
      matrix->may_round_in_use = !matrix->transposed;
    }
  }
  if (std::ranges::none_of(model.parameters, is_grouped, &Parameter::format)) {
    refuse("{}: no matrix is in {}, though config.json's \"quantization_config\" says so", source,
           name_of(model.prequantised_format));
  }
}

}  // namespace headrace
