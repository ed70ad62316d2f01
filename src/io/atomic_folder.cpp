#include "io/atomic_folder.h"

#include <climits>

#include "io/file.h"

namespace headrace {
namespace {

constexpr std::string_view kUnfinished = ".partial";

}  // namespace

std::filesystem::path unfinished_name(const std::filesystem::path& path) {
  const std::string name = path.filename().string().substr(0, NAME_MAX - 1 - kUnfinished.size());
  return path.parent_path() / fmt::format(".{}{}", name, kUnfinished);
}

AtomicFolder::AtomicFolder(std::filesystem::path destination)
    : destination_(std::move(destination)), staging_(unfinished_name(destination_)) {
  std::error_code error;
  if (!is_directory(symlink_status(staging_, error))) remove(staging_, error);
  create_directories(staging_, error);
  if (!error) {
    lock_.emplace(staging_, destination_, "another process is writing this folder");
    for (const auto& entry : std::filesystem::directory_iterator(staging_, error)) {
      if (!error) remove_all(entry.path(), error);
    }
  }
  if (error) fail_on_disk(destination_, "make this folder", error.value());
}

AtomicFolder::~AtomicFolder() {
  std::error_code ignored;
  if (lock_) remove_all(staging_, ignored);
}

void AtomicFolder::commit() {
  for (const auto& entry : std::filesystem::recursive_directory_iterator(staging_)) {
    sync_path(entry.path());
  }
  sync_path(staging_);
  std::error_code error;
  rename(staging_, destination_, error);
  if (error) fail_on_disk(destination_, "put this folder in place", error.value());
  lock_.reset();
  sync_path(absolute(destination_).parent_path());
}

void check_vacant(const std::filesystem::path& folder) {
  std::error_code missing;
  if (exists(symlink_status(folder, missing)) &&
      !(is_directory(symlink_status(folder)) && is_empty(folder))) {
    refuse("{}: something is already there, and is never overwritten\n  Choose another --out.",
           folder.string());
  }
  if (equivalent(folder, ".", missing)) {
    refuse("{}: the current folder cannot be replaced\n  Name a new folder with --out.",
           folder.string());
  }
}

void remove_atomically(const std::filesystem::path& folder) {
  const AtomicFolder removed_at_the_end(folder);
  std::error_code error;
  rename(folder, removed_at_the_end.path(), error);
  if (error) fail_on_disk(folder, "remove this folder", error.value());
}

void replace_file(const std::filesystem::path& path, std::string_view text) {
  replace_file(path, [&](const File& file) { file.append(text); });
}

void replace_file(const std::filesystem::path& path, const std::function<void(const File&)>& fill) {
  const std::filesystem::path staging = unfinished_name(path);
  std::error_code ignored;
  if (is_symlink(staging, ignored)) remove(staging, ignored);
  const File file = File::reopen_exclusive(staging, path);
  try {
    file.truncate(0);
    fill(file);
    file.sync();
    if (std::rename(staging.c_str(), path.c_str()) != 0) fail_on_disk(path, "replace", errno);
  } catch (...) {
    remove(staging, ignored);
    throw;
  }
  sync_path(absolute(path).parent_path());
}

void remove_unfinished(const std::filesystem::path& parent,
                       const std::function<bool(std::string_view)>& is_ours) {
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(parent, ignored)) {
    const std::string name = entry.path().filename();
    if (name.size() > kUnfinished.size() + 1 && name.starts_with('.') &&
        name.ends_with(kUnfinished) &&
        is_ours(std::string_view(name).substr(1, name.size() - kUnfinished.size() - 1))) {
      remove_all(entry.path(), ignored);
    }
  }
}

}  // namespace headrace
