#pragma once

#include "table/table.h"
#include "tasks/graph/data/graph_data.h"

namespace headrace::graph {

struct GraphForm {
  // Otherwise each edge also runs backwards: in a relation of its own, if edges name relations.
  bool directed = false;
  bool keeps_relations = true;
};

// The edges into each node, once each and in the order of relation and source. An edge is its
// relation and its source, in as few bytes as those take. They fill the pages of a scratch file,
// which is read as a table. Only where each node's edges start is always in RAM.
class StoredGraph {
 public:
  // It sorts within `ram_bytes`, or what the node with the most edges takes.
  StoredGraph(const GraphData& data, const GraphForm& form, const std::filesystem::path& folder,
              int64_t ram_bytes, const std::function<void(double)>& on_progress);

  int64_t nodes() const { return std::ssize(starts_) - 1; }
  int64_t edges() const { return starts_.back(); }
  int64_t relations() const { return relations_; }
  int64_t first_edge(int64_t node) const { return starts_[node]; }
  int64_t degree(int64_t node) const { return starts_[node + 1] - starts_[node]; }
  int64_t largest_degree() const { return largest_degree_; }
  uint64_t fingerprint() const { return fingerprint_; }

  int64_t pages() const { return file_.shape[0]; }
  int64_t page_bytes() const { return file_.shape[1]; }
  // To be called before the first read. A later call frees the memory of the earlier one first.
  void open(const TableOptions& options);
  int64_t read_bytes() const { return table_ ? table_->counters().read_bytes.load() : 0; }

  // The sources and types of these edges become those of `list`. Thread-safe.
  void read(std::span<const int64_t> edges, EdgeList& list) const;

 private:
  template <class Use>
  void for_each_entry(const GraphData& data, const Use& use) const;
  void append(uint64_t entry, const File& file);
  void write_pages(const File& file);

  GraphForm form_;
  int64_t relations_;
  int source_bits_;
  int64_t entry_bytes_;
  std::vector<int64_t> starts_;
  int64_t largest_degree_ = 0;
  uint64_t fingerprint_ = 0;
  std::string unwritten_;
  ArrayFile file_;
  std::unique_ptr<Table> table_;
};

}  // namespace headrace::graph
