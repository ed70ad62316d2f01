#include "run/checkpoint.h"

#include <charconv>
#include <ranges>

#include "base/checksum.h"
#include "base/sizes.h"
#include "io/atomic_folder.h"
#include "models/loading/weights_writer.h"

namespace headrace {
namespace {

constexpr std::string_view kStepPrefix = "step-";
constexpr const char* kManifestName = "checkpoint.json";
constexpr const char* kManifestSumName = "checkpoint.sum";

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

}  // namespace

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
  return File::create(folder / Checkpoint::kTensorsName, caching);
}

void write_manifest(const std::filesystem::path& folder, Json manifest) {
  manifest["version"] = kCheckpointVersion;
  const std::string text = to_text(manifest) + "\n";
  write_side_files(folder, {{kManifestName, text}, {kManifestSumName, to_hex(checksum(text))}});
}

Checkpoint::Checkpoint(std::filesystem::path folder, RunKind kind) : folder_(std::move(folder)) {
  manifest_ = parse_json_object(read(kManifestName, read_part(folder_ / kManifestSumName)),
                                folder_ / kManifestName);
  if (const Json version = manifest_.value("version", Json());
      !version.is_number_integer() || version < 1 || version > kCheckpointVersion) {
    refuse(
        "{}: this checkpoint has format version {}, but this Headrace reads up to {}\n  Upgrade "
        "Headrace.",
        folder_.string(), to_text(version), kCheckpointVersion);
  }
  expect_run_kind(manifest_.value("recipe", Json()), kind, folder_);
  tensors_ =
      std::make_shared<const File>(open_part(folder_ / kTensorsName, File::Caching::kDirect));
}

File Checkpoint::open(const std::filesystem::path& name) const { return open_part(folder_ / name); }

std::string Checkpoint::read(const std::filesystem::path& name, const std::string& sum) const {
  std::string text = read_part(folder_ / name);
  if (to_hex(checksum(text)) != sum) {
    throw DiskError((folder_ / name).string(), "the file does not match its checksum");
  }
  return text;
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
