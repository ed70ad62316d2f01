#include "train/checkpoint/checkpoint.h"

#include <charconv>
#include <ranges>

#include "base/checksum.h"
#include "io/atomic_folder.h"
#include "models/adapters/peft_names.h"

namespace headrace {
namespace {

constexpr int64_t kCheckpointVersion = 2;
constexpr std::string_view kStepPrefix = "step-";
constexpr const char* kManifestName = "checkpoint.json";
constexpr const char* kManifestSumName = "checkpoint.sum";
constexpr const char* kTensorsName = "tensors.bin";
constexpr const char* kUnusedStem = "unused";
constexpr const char* kSideFolderName = "files";

// A missing file is damage. One that we may not open is not.
File open_part(const std::filesystem::path& path,
               File::Caching caching = File::Caching::kBuffered) {
  try {
    return File::open(path, caching);
  } catch (const InputError&) {
    std::error_code error;
    if (exists(path, error) || error) throw;
    throw DiskError(path.string(), "the file is missing");
  }
}

std::string read_part(const std::filesystem::path& path) {
  const File file = open_part(path);
  if (file.size_bytes() > kGiB) throw DiskError(file, "the file is too large to be ours");
  std::string text(file.size_bytes(), '\0');
  file.read(0, text.data(), std::ssize(text));
  return text;
}

std::string read_checked_part(const std::filesystem::path& path, const std::string& sum) {
  std::string text = read_part(path);
  if (to_hex(checksum(text)) != sum) {
    throw DiskError(path.string(), "the file does not match its checksum");
  }
  return text;
}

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
  return json;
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

std::filesystem::path checkpoint_path(const std::filesystem::path& checkpoints, int64_t step) {
  return checkpoints / fmt::format("{}{:08}", kStepPrefix, step);
}

std::vector<std::filesystem::path> list_checkpoints(const std::filesystem::path& checkpoints) {
  std::map<int64_t, std::filesystem::path, std::greater<>> by_step;
  std::error_code missing;
  for (const auto& entry : std::filesystem::directory_iterator(checkpoints, missing)) {
    const std::string name = entry.path().filename();
    int64_t step = 0;
    std::from_chars(name.data() + std::min(name.size(), kStepPrefix.size()),
                    name.data() + name.size(), step);
    if (step > 0 && entry.path() == checkpoint_path(checkpoints, step)) {
      by_step[step] = entry.path();
    }
  }
  const auto paths = std::views::values(by_step);
  return {paths.begin(), paths.end()};
}

void prune_checkpoints(const std::filesystem::path& checkpoints, int64_t kept) {
  const std::vector<std::filesystem::path> all = list_checkpoints(checkpoints);
  for (size_t i = kept; i < all.size(); ++i) remove_atomically(all[i]);
}

File create_tensors(const std::filesystem::path& folder, File::Caching caching) {
  return File::create(folder / kTensorsName, caching);
}

void write_manifest(const std::filesystem::path& folder, Json manifest) {
  manifest["version"] = kCheckpointVersion;
  const std::string text = to_text(manifest) + "\n";
  write_side_files(folder, {{kManifestName, text}, {kManifestSumName, to_hex(checksum(text))}});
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
  return writable_ranges(File::reopen(folder / kTensorsName).direct(),
                         record_offsets(model, format));
}

std::vector<FileRange> claim_own_records(File in, const Model& model, const Layout& layout) {
  const std::vector<int64_t> offsets = record_offsets(model, layout.shape.format);
  for (ParameterId id = layout.frozen_count; id < std::ssize(layout.parameters); ++id) {
    const Layout::ParameterEntries& own = layout.parameters[id];
    const int64_t start = offsets[id - layout.frozen_count] + layout.record_offset(id);
    if (own.values > 0) {
      in.preallocate(start + round_up(layout.entries[own.record].bytes, kDiskPageBytes), start);
    }
  }
  return writable_ranges(std::move(in), offsets);
}

void describe_checkpoint(const std::filesystem::path& folder, Json facts, const Model& model,
                         const StateFormat& format, const SliceChecksums& checksums,
                         const SideFiles& side_files) {
  facts.update({{"precision", name_of(format.precision)},
                {"optimizer", name_of(format.moments)},
                {"slice_values", slice_values_of(model)},
                {"files", Json::object()}});
  const std::vector<int64_t> offsets = record_offsets(model, format);
  for (size_t id = 0; id < model.trained().size(); ++id) {
    Json& json = facts["parameters"].emplace_back(parameter_json(model.trained()[id], offsets[id]));
    for (const uint64_t sum : checksums.at(id)) json["checksums"].push_back(to_hex(sum));
  }
  if (const StoredTensors unused = model.unused_in_export(); !unused.empty()) {
    SafetensorsWriter(folder, {}, INT64_MAX, kUnusedStem, unused).finish();
    facts[kUnusedStem] = checksum_of(unused);
  }
  write_side_files(folder / kSideFolderName, side_files);
  for (const auto& [name, text] : side_files) facts["files"][name] = to_hex(checksum(text));
  write_manifest(folder, std::move(facts));
}

Checkpoint::Checkpoint(std::filesystem::path folder, RunKind kind) : folder_(std::move(folder)) {
  const std::filesystem::path path = folder_ / kManifestName;
  manifest_ =
      parse_json_object(read_checked_part(path, read_part(folder_ / kManifestSumName)), path);
  if (const Json version = manifest_.value("version", Json());
      version != kCheckpointVersion && version != 1) {
    refuse(
        "{}: this checkpoint has format version {}, but this Headrace reads up to {}\n  Upgrade "
        "Headrace.",
        folder_.string(), to_text(version), kCheckpointVersion);
  }
  expect_run_kind(manifest_.value("recipe", Json()), kind, folder_);
  tensors_ =
      std::make_shared<const File>(open_part(folder_ / kTensorsName, File::Caching::kDirect));
}

StateFormat Checkpoint::format() const {
  for (const DType precision : {DType::kBF16, DType::kF32}) {
    for (const Moments moments : {Moments::kF32, Moments::kBF16, Moments::kByte}) {
      if (manifest_.at("precision") == name_of(precision) &&
          manifest_.at("optimizer") == name_of(moments)) {
        return {precision, moments};
      }
    }
  }
  refuse("{}: this checkpoint's optimizer or precision is not known\n  Upgrade Headrace.",
         folder_.string());
}

Model Checkpoint::stored_parameters() const {
  Model model;
  std::map<std::string, int64_t> rows;
  for (const Json& json : manifest_.at("parameters")) {
    Parameter& parameter = model.parameters[model.add_parameter(json.at("name"), json.at("shape"))];
    parameter.first_row = json.at("first_row");
    parameter.stacked = json.value("stacked", false);
    rows[parameter.name] += parameter.shape[0];
  }
  for (Parameter& parameter : model.parameters) parameter.tensor_rows = rows[parameter.name];
  return model;
}

std::vector<FileRange> Checkpoint::records(const Model& model) const {
  const std::vector<int64_t> offsets = record_offsets(model, format());
  if (tensors_->size_bytes() != offsets.back()) {
    throw DiskError(*tensors_, fmt::format("the file has {} bytes, and not {}",
                                           tensors_->size_bytes(), offsets.back()));
  }
  const Json& stored = manifest_.at("parameters");
  const int64_t slice = slice_values_of(model);
  bool matches = stored.size() == model.trained().size() && manifest_.at("slice_values") == slice;
  std::vector<FileRange> ranges;
  for (size_t id = 0; id < stored.size() && matches; ++id) {
    Json json = stored[id];
    FileRange& range = ranges.emplace_back(FileRange{tensors_, offsets[id]});
    for (const Json& sum : json.at("checksums")) {
      range.checksums.push_back(std::stoull(sum.get<std::string>(), nullptr, 16));
    }
    json.erase("checksums");
    const std::string& name = model.trained()[id].name;
    if (compared_name(json.at("name")) == compared_name(name)) json["name"] = name;
    matches = json == parameter_json(model.trained()[id], offsets[id]) &&
              std::ssize(range.checksums) == ceil_div(model.trained()[id].size(), slice);
  }
  if (!matches) refuse("{}: its tensors are not those of the model", folder_.string());
  return ranges;
}

SideFiles Checkpoint::side_files() const {
  SideFiles files;
  for (const auto& [name, sum] : manifest_.at("files").items()) {
    if (!stays_in_folder(name)) {
      refuse("{}: \"{}\" is not the name of a file in it", folder_.string(), name);
    }
    files[name] = read_checked_part(folder_ / kSideFolderName / name, sum);
  }
  return files;
}

StoredTensors Checkpoint::unused_tensors() const {
  if (!manifest_.contains(kUnusedStem)) return {};
  const File file = open_part(folder_ / (std::string(kUnusedStem) + ".safetensors"));
  try {
    StoredTensors tensors = read_safetensors(file.name());
    if (manifest_.at(kUnusedStem) == Json(checksum_of(tensors))) return tensors;
  } catch (const InputError&) {
    throw DiskError(file, "the file is not whole");
  }
  throw DiskError(file, "the file does not match its checksum");
}

std::vector<std::filesystem::path> use_first_whole(
    const std::vector<std::filesystem::path>& candidates,
    const std::function<void(const Checkpoint&)>& use,
    const std::function<void(const std::string&)>& warn, const std::string& remedy, RunKind kind,
    const Group& group) {
  const auto damage_in = [&](const std::filesystem::path& folder) -> std::optional<std::string> {
    Json own;
    try {
      use(Checkpoint(folder, kind));
    } catch (const DiskError& error) {
      if (!error.file_name().starts_with((folder / "").string())) throw;
      own = error.what();
    }
    for (const Json& damage : group.exchange("damage", own)) {
      if (!damage.is_null()) return damage.get<std::string>();
    }
    return std::nullopt;
  };
  std::vector<std::filesystem::path> damaged;
  for (const std::filesystem::path& folder : candidates) {
    // A read may fail once and leave the checkpoint whole.
    const std::optional<std::string> damage = damage_in(folder) ? damage_in(folder) : std::nullopt;
    if (!damage) break;
    damaged.push_back(folder);
    if (damaged.size() == candidates.size()) {
      refuse("{}\n  That checkpoint is damaged, and there is no earlier one. {}", *damage, remedy);
    }
    warn(fmt::format("{}. The checkpoint before it is used instead", *damage));
  }
  return damaged;
}

}  // namespace headrace
