#pragma once

#include "table/array_file.h"
#include "tasks/graph/data/edge_list.h"
#include "tasks/graph/data/names.h"

namespace headrace::graph {

inline constexpr int64_t kMostClasses = 1 << 16;

enum class Split : uint8_t { kNone, kTrain, kValid, kTest };
inline constexpr std::array kSplitNames = {"", "train", "valid", "test"};

struct Edge {
  int32_t source = 0;
  int32_t relation = 0;
  int32_t target = 0;
};

// A graph as its files give it: first any list of nodes, then the edges, then the labels. The edges
// go to a scratch file, and what there is for each node stays in RAM. Whatever is added throws
// InputError with the cause, to which the caller adds the file and line.
//
// The nodes are those of the list. Without one they are the numbers of the features' rows, and
// without features all that the edges name, in sorted order. So no result depends on the order of
// edges or labels.
class GraphData {
 public:
  GraphData(const std::filesystem::path& scratch_folder,
            const std::optional<std::filesystem::path>& features, std::optional<int64_t> ram_bytes);

  // `list` is the name of the file, for messages.
  void add_node(std::string_view name, std::string_view list);
  // After the list: throws InputError unless the features have a row for each of its nodes.
  void check_list() const;
  void add_edge(std::string_view source, std::optional<std::string_view> relation,
                std::string_view target);
  // A node with no label is passed over. Those without `split` are shared out 80, 10 and 10.
  void add_label(std::string_view node, std::string_view label,
                 std::optional<std::string_view> split);
  // Throws InputError if there is nothing to learn. All that follows is for afterwards.
  void finish();
  // What in the labels is allowed, but is often a mistake.
  std::vector<std::string> doubts() const;

  const std::optional<ArrayFile>& features() const { return features_; }
  int64_t nodes() const { return has_names() ? nodes_.size() : features_.value().shape[0]; }
  int64_t edges() const { return edge_count_; }
  // None, if the edges name none.
  const Names& relations() const { return relations_; }
  const Names& classes() const { return classes_; }
  std::string node_name(int32_t node) const;
  // Names::kAbsent for none.
  int32_t label_of(int64_t node) const { return labels_[node]; }
  Split split_of(int64_t node) const { return splits_[node]; }
  // In rising order.
  const std::vector<int32_t>& nodes_in(Split split) const;
  uint64_t checksum_of_labels() const;

  void for_edges(const std::function<void(std::span<const Edge>)>& use) const;
  // Frees their file.
  void forget_edges();

 private:
  bool has_names() const { return !list_.empty() || !features_; }
  int32_t add_name(Names& names, const std::string& name, int64_t most, const char* plural);
  int32_t known_node(const std::string& name);
  void write_edges();
  void close_edges();
  void share_out_labels();

  std::optional<ArrayFile> features_;
  std::optional<int64_t> ram_bytes_;
  std::string list_;
  Names nodes_;
  Names relations_;
  Names classes_;
  std::optional<File> edge_file_;
  std::vector<Edge> unwritten_;
  int64_t edge_count_ = 0;
  bool has_all_edges_ = false;
  // What the numbers in that file became when the names were sorted.
  std::vector<int32_t> node_numbers_;
  std::vector<int32_t> relation_numbers_;
  std::vector<int32_t> labels_;
  std::vector<Split> splits_;
  std::map<std::string, int64_t> missing_labels_;
  bool has_splits_ = false;
  std::array<std::vector<int32_t>, kSplitNames.size()> members_;
};

}  // namespace headrace::graph
