#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>

namespace headrace {

// Tells from a file's metadata whether its bytes are still those that it had when it was opened.
// The system moves a file's times before it changes the bytes, so a check after a read covers that
// read. Thread-safe.
class FileWatch {
 public:
  // If the file was written within the last tick of its clock, this waits for the next, so that no
  // later write leaves the times as they are.
  FileWatch(int descriptor, std::string name);

  // Throws Error if the file may have been written since, and then ever after. Renaming, replacing,
  // linking or removing it changes no bytes, and nor do chmod and chown.
  void check(int descriptor);

  // Names the bytes as they were opened, across processes. Nothing if the file system's times are
  // whole seconds: images such as squashfs give different files the same ones.
  std::optional<std::string> version() const;

 private:
  // What moves the change time, and leaves the bytes alone.
  struct Attributes {
    uint64_t links = 0;
    uint32_t mode = 0;
    uint32_t owner = 0;
    uint32_t group = 0;
    std::string path;

    bool operator==(const Attributes&) const = default;
  };

  // Tells whether this machine's kernel has seen certain events on a file.
  class Tripwire {
   public:
    Tripwire(int instance, uint32_t events, int descriptor);

    // Since the last call. Nothing if it cannot tell.
    std::optional<bool> was_tripped(int descriptor);

   private:
    int instance_;
    uint32_t events_;
    int watch_ = -1;
  };

  struct Stamp {
    uint64_t device = 0;
    uint64_t inode = 0;
    int64_t bytes = 0;
    int64_t modified_nanoseconds = 0;
    int64_t changed_nanoseconds = 0;
    Attributes attributes;  // stamp_of() leaves out the path, which takes another call.
  };

  Stamp stamp_of(int descriptor) const;
  static void settle(const Stamp& stamp);
  bool is_as_opened(const Stamp& stamp) const;
  bool accept(int descriptor);

  const std::string name_;
  Tripwire writes_;
  Tripwire touches_;
  const Stamp opened_;
  // Atomic, so that the usual check takes no lock, which a fork could leave held.
  std::atomic<int64_t> accepted_nanoseconds_ = opened_.changed_nanoseconds;
  std::atomic<bool> has_changed_ = false;
  std::mutex mutex_;
  Attributes accepted_ = opened_.attributes;
  bool may_be_written_ = false;
};

}  // namespace headrace
