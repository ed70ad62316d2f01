#include "train/records.h"

#include <map>

#include "base/checksum.h"
#include "models/adapters/peft_names.h"

namespace headrace {
namespace {

constexpr const char* kUnusedStem = "unused";
constexpr const char* kSideFolderName = "files";

// Of the names, types, shapes and bytes.
std::string checksum_of(const StoredTensors& tensors) {
  uint64_t sum = 0;
  for (const auto& [name, tensor] : tensors) {
    const std::string facts = to_text(Json{name, tensor.type_name, tensor.shape});
    sum = checksum(facts.data(), std::ssize(facts), sum);
    read_in_pieces(tensor, [&](int64_t /*offset*/, std::span<const std::byte> bytes) {
      sum = checksum(bytes.data(), std::ssize(bytes), sum);
    });
  }
  return to_hex(sum);
}

// All of a parameter's entry in the manifest but its checksums.
Json parameter_json(const Parameter& parameter, int64_t offset) {
  Json json = {{"name", parameter.name},
               {"shape", parameter.shape},
               {"first_row", parameter.first_row},
               {"offset", offset}};
  if (parameter.stacked) json["stacked"] = true;
  if (parameter.file_shape) json["tensor_shape"] = *parameter.file_shape;
  return json;
}

StoredTensors frozen_tensors(const Json& facts) {
  const std::string folder = facts.at("folder");
  std::error_code missing;
  StoredTensors tensors = std::filesystem::is_directory(folder, missing)
                              ? read_safetensors_folder(folder)
                              : StoredTensors();
  for (const Json& name : facts.at("replaced")) tensors.erase(name.get<std::string>());
  if (facts.at("checksum") != Json(checksum_of(tensors))) {
    refuse(
        "{}: the frozen weights that the run started from are no longer there\n  Put them back, or "
        "resume the run with MODEL where it is now.",
        folder);
  }
  return tensors;
}

std::vector<FileRange> writable_ranges(File in, const std::vector<int64_t>& offsets) {
  const auto file = std::make_shared<const File>(std::move(in));
  std::vector<FileRange> ranges(offsets.size() - 1);
  for (size_t id = 0; id < ranges.size(); ++id) ranges[id] = {file, offsets[id], true};
  return ranges;
}

}  // namespace

std::vector<int64_t> record_offsets(const Model& model, const StateFormat& format) {
  const int64_t slice = slice_values_of(model);
  std::vector<int64_t> offsets{0};
  for (const Parameter& parameter : model.trained()) {
    const int64_t bytes = parameter.size() / slice * record_bytes(slice, format) +
                          record_bytes(parameter.size() % slice, format);
    offsets.push_back(offsets.back() + round_up(bytes, kDiskPageBytes));
  }
  return offsets;
}

std::vector<FileRange> create_records(const std::filesystem::path& folder, const Model& model,
                                      const StateFormat& format) {
  const std::vector<int64_t> offsets = record_offsets(model, format);
  File file = create_tensors(folder, File::Caching::kDirect);
  file.preallocate(offsets.back());
  return writable_ranges(std::move(file), offsets);
}

std::vector<FileRange> join_records(const std::filesystem::path& folder, const Model& model,
                                    const StateFormat& format) {
  return writable_ranges(File::reopen(folder / Checkpoint::kTensorsName).direct(),
                         record_offsets(model, format));
}

std::vector<FileRange> claim_own_records(File in, const Model& model, const Layout& layout) {
  const std::vector<int64_t> offsets = record_offsets(model, layout.shape.format);
  for (size_t i = 0; const ParameterId id : layout.trained_ids) {
    const ParameterEntries& own = layout.parameters[id];
    const int64_t start = offsets[i++] + layout.record_offset(id);
    if (own.values > 0) {
      in.preallocate(start + round_up(layout.entries[own.record].bytes, kDiskPageBytes), start);
    }
  }
  return writable_ranges(std::move(in), offsets);
}

Json describe_records(const std::filesystem::path& folder, const Model& model,
                      const StateFormat& format, const SliceChecksums& checksums,
                      const SideFiles& side_files) {
  Json facts = {{"precision", name_of(format.precision)},
                {"optimizer", name_of(format.moments)},
                {"slice_values", slice_values_of(model)},
                {"files", Json::object()}};
  const std::vector<int64_t> offsets = record_offsets(model, format);
  const std::vector<Parameter> trained = model.trained();
  for (size_t id = 0; id < trained.size(); ++id) {
    Json& json = facts["parameters"].emplace_back(parameter_json(trained[id], offsets[id]));
    for (const uint64_t sum : checksums.at(id)) json["checksums"].push_back(to_hex(sum));
  }
  if (const StoredTensors unused = model.unused_in_checkpoint(); !unused.empty()) {
    SafetensorsWriter(folder, {}, INT64_MAX, kUnusedStem, unused).finish();
    facts[kUnusedStem] = checksum_of(unused);
  }
  write_side_files(folder / kSideFolderName, side_files);
  for (const auto& [name, text] : side_files) facts["files"][name] = to_hex(checksum(text));
  return facts;
}

Json describe_frozen(const Model& model) {
  const StoredTensors frozen = model.unused_in_export();
  Json replaced = Json::array();
  for (const auto& [name, tensor] : model.stored) {
    if (!frozen.contains(name)) replaced.push_back(name);
  }
  const std::filesystem::path file = frozen.begin()->second.file->name();
  return {{"folder", absolute(file).parent_path().string()},
          {"replaced", replaced},
          {"checksum", checksum_of(frozen)}};
}

StateFormat format_of(const Checkpoint& checkpoint) {
  for (const DType precision : {DType::kBF16, DType::kF32}) {
    for (const Moments moments : {Moments::kF32, Moments::kBF16, Moments::kByte}) {
      if (checkpoint.manifest().at("precision") == name_of(precision) &&
          checkpoint.manifest().at("optimizer") == name_of(moments)) {
        return {precision, moments};
      }
    }
  }
  refuse("{}: this checkpoint's optimizer or precision is not known\n  Upgrade Headrace.",
         checkpoint.folder().string());
}

Model stored_parameters(const Checkpoint& checkpoint) {
  Model model;
  std::map<std::string, int64_t> rows;
  for (const Json& json : checkpoint.manifest().at("parameters")) {
    Parameter& parameter = model.parameters[model.add_parameter(json.at("name"), json.at("shape"))];
    parameter.first_row = json.at("first_row");
    parameter.stacked = json.value("stacked", false);
    if (json.contains("tensor_shape")) parameter.file_shape = json["tensor_shape"].get<Shape>();
    rows[parameter.name] += parameter.shape[0];
  }
  for (Parameter& parameter : model.parameters) parameter.tensor_rows = rows[parameter.name];
  return model;
}

std::vector<FileRange> records_of(const Checkpoint& checkpoint, const Model& model) {
  const int64_t bytes = record_offsets(model, format_of(checkpoint)).back();
  const File& file = *checkpoint.tensors();
  if (file.size_bytes() != bytes) {
    throw DiskError(file,
                    fmt::format("the file has {} bytes, and not {}", file.size_bytes(), bytes));
  }
  std::map<std::pair<std::string, int64_t>, const Json*> stored;
  for (const Json& json : checkpoint.manifest().at("parameters")) {
    stored[{compared_name(json.at("name")), json.at("first_row")}] = &json;
  }
  const auto check = [&](bool matches) {
    if (!matches) {
      refuse("{}: its tensors are not those of the model", checkpoint.folder().string());
    }
  };
  const int64_t slice = slice_values_of(model);
  check(stored.size() == model.trained_ids().size() &&
        checkpoint.manifest().at("slice_values") == slice);
  std::vector<FileRange> ranges;
  for (const Parameter& parameter : model.trained()) {
    const auto found = stored.find({compared_name(parameter.name), parameter.first_row});
    check(found != stored.end());
    const Json& json = *found->second;
    check(json.at("shape") == parameter.shape &&
          json.value("stacked", false) == parameter.stacked &&
          std::ssize(json.at("checksums")) == ceil_div(parameter.size(), slice));
    FileRange& range = ranges.emplace_back(FileRange{checkpoint.tensors(), json.at("offset")});
    for (const Json& sum : json.at("checksums")) {
      range.checksums.push_back(std::stoull(sum.get<std::string>(), nullptr, 16));
    }
  }
  return ranges;
}

SideFiles side_files_of(const Checkpoint& checkpoint) {
  SideFiles files;
  for (const auto& [name, sum] : checkpoint.manifest().at("files").items()) {
    if (!stays_in_folder(name)) {
      refuse("{}: \"{}\" is not the name of a file in it", checkpoint.folder().string(), name);
    }
    files[name] = checkpoint.read(std::filesystem::path(kSideFolderName) / name, sum);
  }
  return files;
}

StoredTensors unused_tensors(const Checkpoint& checkpoint) {
  if (checkpoint.manifest().contains(kFrozenKey)) {
    return frozen_tensors(checkpoint.manifest().at(kFrozenKey));
  }
  if (!checkpoint.manifest().contains(kUnusedStem)) return {};
  const File file = checkpoint.open(std::string(kUnusedStem) + ".safetensors");
  try {
    StoredTensors tensors = read_safetensors(file.name());
    if (checkpoint.manifest().at(kUnusedStem) == Json(checksum_of(tensors))) return tensors;
  } catch (const InputError&) {
    throw DiskError(file, "the file is not whole");
  }
  throw DiskError(file, "the file does not match its checksum");
}

}  // namespace headrace
