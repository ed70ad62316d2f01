#pragma once

#include "run/run.h"
#include "tasks/graph/graph_task.h"
#include "tasks/graph/tuning.h"

namespace headrace::graph {

// One run of node classification, from the start or from RUN's last checkpoint, to RUN's model,
// predictions and embeddings. Construct it, fill its data, and run it once.
class GraphRun final : private TaskLoader {
 public:
  // Checks the device, the folders and the header of the features.
  explicit GraphRun(GraphOptions options);

  GraphData& data() { return data_; }

  // Returns a summary as JSON; after a stop, that is `stopped` and `saved_step` alone.
  std::string run(const EventHandler& on_event);

 private:
  void prepare() override;
  void check_finished(const Json& recipe) override { take_up(recipe, nullptr); }
  void load(const Checkpoint* checkpoint) override;
  std::unique_ptr<Task> make_task() override;

  Budgets budgets_now(Remarks& remarks) const;
  TableOptions table_options(int64_t ram_bytes) const;
  void store_graph(Reporter& reporter);
  void plan(Reporter& reporter);
  void open_tables();
  void checksum_graph(Reporter& reporter);
  bool is_tuned() const;
  void make_recipe(const Tuning& tuning, bool was_tuned);
  void take_up(const Json& before, const Checkpoint* checkpoint);
  Json describe_graph() const;

  StoredGraph& graph() { return graph_.value(); }
  Network& network() { return network_.value(); }
  Batches::Source source();

  GraphOptions options_;
  std::unique_ptr<Device> device_;
  RunFolder folder_;
  GraphData data_;
  std::optional<Reporter> reporter_;
  std::optional<StoredGraph> graph_;
  std::optional<Network> network_;
  Tuning usual_;
  GraphPlan plan_;
  Json recipe_;
  std::unique_ptr<Table> inputs_;
  std::unique_ptr<Table> moments_;
  std::shared_ptr<void> device_workspace_;
  std::optional<NodeTrainer> trainer_;
};

}  // namespace headrace::graph
