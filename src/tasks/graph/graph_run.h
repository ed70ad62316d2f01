#pragma once

#include "tasks/graph/graph_loop.h"

namespace headrace::graph {

// One run of node classification, from the start or from RUN's last checkpoint, to RUN's model,
// predictions and embeddings. Construct it, fill its data, and run it once.
class GraphRun {
 public:
  // Checks the device, the folders and the header of the features.
  explicit GraphRun(GraphOptions options);

  GraphData& data() { return data_; }

  // Returns a summary as JSON; after a stop, that is `stopped` and `saved_step` alone.
  std::string run(const EventHandler& on_event);

 private:
  Budgets budgets_now(Remarks& remarks) const;
  TableOptions table_options(int64_t ram_bytes) const;
  void store_graph(Reporter& reporter);
  void plan(Reporter& reporter);
  void open_tables();
  void make_recipe(Reporter& reporter);
  void check_recipe(const Json& before, const Checkpoint* checkpoint) const;
  Json train_and_predict(Reporter& reporter);
  void write_model(const std::filesystem::path& folder);
  Json describe_graph() const;

  StoredGraph& graph() { return graph_.value(); }
  Network& network() { return network_.value(); }
  Batches::Source source();

  GraphOptions options_;
  std::unique_ptr<Device> device_;
  RunFolder folder_;
  GraphData data_;
  double start_seconds_ = 0;
  std::optional<StoredGraph> graph_;
  std::optional<Network> network_;
  int64_t steps_ = 0;
  GraphPlan plan_;
  Json recipe_;
  std::unique_ptr<Table> inputs_;
  std::unique_ptr<Table> moments_;
};

}  // namespace headrace::graph
