#pragma once

#include "run/reporter.h"
#include "run/task.h"
#include "tasks/graph/data/pipeline.h"
#include "tasks/graph/graph_plan.h"
#include "tasks/graph/node_trainer.h"

namespace headrace::graph {

// Node classification, as the loop drives it. Its export also predicts every node.
class GraphTask final : public Task {
 public:
  // All of it must outlive the task, which frees the two tables as it exports.
  struct Parts {
    Batches::Source source;
    const GraphPlan& plan;
    const RunFolder& folder;
    const Device& device;
    const Network& network;
    NodeTrainer& trainer;
    std::unique_ptr<Table>& inputs;
    std::unique_ptr<Table>& moments;
    Reporter& reporter;
  };

  GraphTask(const Parts& parts, const Json& recipe, const Json& summary);

  const Device& device() const override { return parts_.device; }
  StepOutcome step(int64_t number, int64_t updates, int64_t examples,
                   double learning_rate) override;
  Json evaluate() override;
  Json totals() override;

  void begin_save(const std::filesystem::path& folder) override;
  DiskTimes finish_save() override { return {.service_seconds = save_seconds_}; }
  Json describe_save(const std::filesystem::path& /*folder*/) const override {
    return {{"parts", saved_}};
  }
  std::exception_ptr export_model(const std::filesystem::path& folder, Json& summary) override;

 private:
  // What only the steps need.
  struct Training {
    explicit Training(const Parts& parts)
        : phase(begin_phase(parts.plan)),
          batches(parts.source, Split::kTrain),
          held_out(parts.source, Split::kValid) {}

    ScopedWorkspace phase;
    Batches batches;
    Batches held_out;
    std::optional<Pipeline<Batch>> pipeline;  // From the first step that it takes.
  };

  void write_model(const std::filesystem::path& folder) const;

  Parts parts_;
  std::unique_ptr<Training> training_ = std::make_unique<Training>(parts_);
  std::map<std::string, double> seconds_{{"wait_seconds", 0}};
  Json saved_;
  double save_seconds_ = 0;
};

}  // namespace headrace::graph
