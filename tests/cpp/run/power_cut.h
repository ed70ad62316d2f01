#pragma once

#include <sys/stat.h>

#include <map>

#include "io/file.h"
#include "support/basics.h"

namespace headrace {

// Follows the flushes under a folder, and makes copies of what a power cut would leave of it.
class PowerCut {
 public:
  explicit PowerCut(std::filesystem::path root) : root_(std::move(root)) {}

  void note_flush(int descriptor) {
    const std::filesystem::path path = fmt::format("/proc/self/fd/{}", descriptor);
    Node& node = node_of(path);
    if (!node.is_folder) {
      node.bytes = contents_of(path);
      return;
    }
    node.children.clear();
    for (const auto& entry : std::filesystem::directory_iterator(path)) {
      node.children[entry.path().filename()] = &node_of(entry.path());
    }
  }

  // A file has what it had at its last flush. So has a folder, unless `names_survive`, as they may
  // on a file system that journals names and not data.
  void copy_remains(const std::filesystem::path& to, bool names_survive) {
    if (!names_survive) {
      write_flushed(node_of(root_), to);
      return;
    }
    for (const auto& entry : std::filesystem::recursive_directory_iterator(root_)) {
      const Node& node = node_of(entry.path());
      write_flushed({node.is_folder, node.bytes}, to / entry.path().lexically_relative(root_));
    }
  }

 private:
  struct Node {
    bool is_folder = false;
    std::string bytes;
    std::map<std::string, const Node*> children;
    std::ifstream pin;  // An open file's number is not given to another.
  };

  Node& node_of(const std::filesystem::path& path) {
    struct stat status{};
    HEADRACE_CHECK(stat(path.c_str(), &status) == 0, "{} is missing", path.string());
    Node& node = nodes_[status.st_ino];
    node.is_folder = S_ISDIR(status.st_mode);
    if (!node.pin.is_open()) node.pin.open(path);
    return node;
  }

  // NOLINTNEXTLINE(misc-no-recursion): as deep as the folders are.
  static void write_flushed(const Node& node, const std::filesystem::path& to) {
    if (!node.is_folder) {
      std::ofstream(to, std::ios::binary) << node.bytes;
      return;
    }
    create_directories(to);
    for (const auto& [name, child] : node.children) write_flushed(*child, to / name);
  }

  std::filesystem::path root_;
  std::map<ino_t, Node> nodes_;
};

}  // namespace headrace
