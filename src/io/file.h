#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/error.h"

namespace headrace {

class FileWatch;

// An open file. Reads and writes take an offset, so threads may share one. Every error names the
// file: opening throws InputError, and later failures throw as fail_on_disk does.
class File {
 public:
  // kDirect bypasses the page cache where the file system allows it. Such a file takes only
  // transfers aligned to kDiskPageBytes.
  enum class Caching : uint8_t { kBuffered, kDirect };

  static File open(const std::filesystem::path& path, Caching caching = Caching::kBuffered);
  // For a file that is relied on not to change, such as a model's weights. Once it has been written
  // to, every read of it fails, here and in a DiskQueue.
  static File open_watched(const std::filesystem::path& path);
  // Fails if `path` exists, so that nothing is ever overwritten.
  static File create(const std::filesystem::path& path, Caching caching = Caching::kBuffered);
  // For reading and writing. It is made if it is missing.
  static File reopen(const std::filesystem::path& path);
  // The same for a file that its owner alone may use. It must not be a link.
  static File reopen_private(const std::filesystem::path& path, Caching caching);
  // The same for a file that processes take turns to write and rename: it waits until no other has
  // it from here. It must not be a link. Errors call it `name`.
  static File reopen_exclusive(const std::filesystem::path& path, const std::string& name);
  // A file in `folder` that has no name. No other process can open it, and the system frees it
  // when this one ends, however it ends.
  static File scratch(const std::filesystem::path& folder, Caching caching = Caching::kBuffered);

  File(File&& other) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  int descriptor() const { return descriptor_; }
  const std::string& name() const { return name_; }
  int64_t size_bytes() const;

  // The same file as Caching::kDirect, once it has been written without.
  File direct() &&;
  // Another handle, for reads at any alignment. It is of this file, whatever now has its name.
  File buffered() const;
  // False if the file system refused Caching::kDirect.
  bool is_direct() const;
  // What reads must be aligned to. Many drives take less than kDiskPageBytes.
  int64_t sector_bytes() const;

  // Both mean nothing unless it is watched. FileWatch describes them.
  void check_unchanged() const;
  std::optional<std::string> version() const;

  // Claims disk space now, so that writes from `offset` up to `bytes` cannot run out of it.
  void preallocate(int64_t bytes, int64_t offset = 0) const;
  void read(int64_t offset, void* data, int64_t bytes) const;
  void write(int64_t offset, const void* data, int64_t bytes) const;
  void append(std::string_view text) const;
  void truncate(int64_t bytes) const;
  void sync() const;

 private:
  File(int descriptor, std::string name, Caching caching,
       std::shared_ptr<FileWatch> watch = nullptr);

  int descriptor_;
  std::string name_;
  std::shared_ptr<FileWatch> watch_;
};

// A file gave an error, or other bytes than were written to it.
class DiskError : public TransientError {
 public:
  DiskError(const File& file, const std::string& cause) : DiskError(file.name(), cause) {}
  DiskError(const std::string& name, const std::string& cause)
      : TransientError(name + ": " + cause), name_bytes_(name.size()) {}

  std::string_view file_name() const { return {what(), name_bytes_}; }

 private:
  size_t name_bytes_;
};

// For the data called `what`, which was read from `offset`.
inline DiskError checksum_mismatch(const File& file, int64_t offset, std::string_view what) {
  return {file, fmt::format("the data at byte {} ({}) does not match its checksum", offset, what)};
}

// Throws for an errno: Error if there is no room, which a restart cannot mend, and else DiskError.
[[noreturn]] void fail_on_disk(const std::string& name, const std::string& action, int code);

// Flushes a file, or the entries of a folder.
void sync_path(const std::filesystem::path& path);

// The user's cache folder for Headrace. It may not exist.
std::filesystem::path cache_folder();

// The file system that holds a folder.
struct Volume {
  uint64_t id = 0;
  int64_t free_bytes = 0;
  bool in_memory = false;  // A tmpfs: its files take RAM.
};

// For a folder that does not exist yet, the volume that it would be made on.
Volume volume_of(const std::filesystem::path& folder);

// `wanted`, else `usual` unless it is on a tmpfs, else the user's cache folder. It may not exist.
// Throws InputError if the choice is on a tmpfs.
std::filesystem::path choose_scratch(const std::filesystem::path& usual,
                                     const std::optional<std::filesystem::path>& wanted);

// The system's words for an errno value.
std::string describe_errno(int code);

}  // namespace headrace
