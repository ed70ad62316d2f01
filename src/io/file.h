#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace headrace {

// An open file. Reads and writes take an offset, so threads may share one. Every error names the
// file: opening throws InputError, and later failures throw Error.
class File {
 public:
  // kDirect bypasses the page cache where the file system allows it. Such a file takes only
  // transfers aligned to kBlockBytes.
  enum class Caching : uint8_t { kBuffered, kDirect };

  static File open(const std::filesystem::path& path, Caching caching = Caching::kBuffered);
  // Fails if `path` exists, so that nothing is ever overwritten.
  static File create(const std::filesystem::path& path);
  // A file in `folder` that has no name. No other process can open it, and the system frees it
  // when this one ends, however it ends.
  static File scratch(const std::filesystem::path& folder, Caching caching = Caching::kBuffered);

  File(File&& other) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  int descriptor() const { return descriptor_; }
  const std::string& name() const { return name_; }
  int64_t size_bytes() const;

  // Claims disk space now, so that writes below `bytes` cannot run out of it. Throws InputError.
  void preallocate(int64_t bytes) const;
  void read(int64_t offset, void* data, int64_t bytes) const;
  void write(int64_t offset, const void* data, int64_t bytes) const;
  void sync() const;

 private:
  File(int descriptor, std::string name, Caching caching);

  int descriptor_;
  std::string name_;
};

// The file system that holds a folder.
struct Volume {
  uint64_t id = 0;
  int64_t free_bytes = 0;
  bool in_memory = false;  // A tmpfs: its files take RAM.
};

// For a folder that does not exist yet, the volume that it would be made on.
Volume volume_of(const std::filesystem::path& folder);

// The system's words for an errno value.
std::string describe_errno(int code);

}  // namespace headrace
