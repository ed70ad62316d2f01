#include "run/run_folder.h"

#include <c10/util/ScopeExit.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <random>

#include "base/error.h"
#include "plan/hardware/machine.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kResultVersion = 1;
// Of the file by which ranks tell that they share the folder.
constexpr std::string_view kMarkPrefix = "ranks-";

// Returns whether the folder is new.
bool make_folder(const fs::path& path) {
  std::error_code error;
  const bool made = create_directories(path, error);
  if (error) refuse("{}: cannot make this folder: {}", path.string(), error.message());
  return made;
}

}  // namespace

RunFolder::RunFolder(fs::path path, const std::optional<fs::path>& scratch,
                     const fs::path& source_model, RunKind kind, Group group)
    : group_(std::move(group)),
      kind_(kind),
      path_(std::move(path)),
      scratch_(choose_scratch(path_, scratch)) {
  std::error_code missing;
  if (equivalent(path_, source_model, missing)) {
    refuse("{}: this is the source model, which is never written\n  Choose another --out.",
           path_.string());
  }
  group_.leader_first("folder", [&] {
    read_result();
    if (scratch_ != path_) make_folder(scratch_);
    if (group_.is_leader()) take_over();
  });
  if (!group_.is_alone()) check_is_shared();
}

void RunFolder::take_over() {
  made_ = make_folder(path_);
  if (access(path_.c_str(), W_OK) != 0) refuse("{}: {}", path_.string(), describe_errno(errno));
  lock_.emplace(path_, path_, "another process is training into this folder");
  remove_unfinished(path_, [&](std::string_view name) {
    return name == kModelName || name == kPredictionsName || name == kEmbeddingsName ||
           name == plan().filename() || name == result_path().filename() ||
           name == unused().filename() || name == kDataName || name == kSamplesName ||
           name.starts_with(kMarkPrefix);
  });
  remove_unfinished(checkpoints(), [](std::string_view name) { return name.starts_with("step-"); });
}

void RunFolder::check_is_shared() const {
  const std::string mark = fmt::format("{}{:x}", kMarkPrefix, std::random_device()());
  const std::string name = group_.leaders("mark", unfinished_name(mark).string());
  std::error_code ignored;
  const auto tidy = c10::make_scope_exit([&] { remove(path_ / name, ignored); });
  group_.leader_first("marked", [&] {
    if (group_.is_leader()) File::create(path_ / name);
    if (exists(path_ / name, ignored)) return;
    refuse(
        "{}: this is not the folder that rank 0 has\n  --out must be on a file system that all "
        "hosts share. --disk may be each host's own.",
        path_.string());
  });
}

RunFolder::~RunFolder() {
  if (made_) rmdir(path_.c_str());
}

void RunFolder::read_result() {
  std::error_code missing;
  if (!exists(symlink_status(model(), missing))) return;
  const Json result =
      exists(result_path(), missing) ? read_json_object(result_path()) : Json::object();
  if (result.value("version", Json()) != kResultVersion || !result.contains("recipe") ||
      !result.contains("summary")) {
    refuse("{}: a model is already there, and is never overwritten\n  Choose another --out.",
           model().string());
  }
  expect_run_kind(result.at("recipe"), kind_, path_);
  result_ = result;
}

void RunFolder::finish(AtomicFolder& model, const Json& recipe, const Json& summary) const {
  // A result without its model would vouch for whatever else takes the model's place.
  const auto withdraw = c10::make_scope_exit([&] {
    std::error_code ignored;
    if (exists(model.path(), ignored)) remove(result_path(), ignored);
  });
  const Json result = {{"version", kResultVersion}, {"recipe", recipe}, {"summary", summary}};
  replace_file(result_path(), to_text(result, true) + "\n");
  model.commit();
}

File RunFolder::resume_metrics(int64_t last_step) const {
  if (!group_.is_leader()) return File::scratch(scratch_);
  int64_t kept_bytes = 0;
  int64_t kept_step = 0;
  std::ifstream lines(metrics());
  for (std::string text; last_step > 0 && std::getline(lines, text) && !lines.eof();) {
    const Json line = Json::parse(text, nullptr, false);
    const Json step = line.is_object() ? line.value("step", Json()) : Json();
    if (!step.is_number_integer() || step <= kept_step || step > last_step) break;
    kept_step = step;
    kept_bytes += std::ssize(text) + 1;
  }
  // A link is replaced, and what it points to is left alone.
  if (kept_bytes == 0) unlink(metrics().c_str());
  File file = File::reopen(metrics());
  file.truncate(kept_bytes);
  return file;
}

}  // namespace headrace
