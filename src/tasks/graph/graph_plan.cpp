#include "tasks/graph/graph_plan.h"

#include "run/checkpoint.h"
#include "run/disk_space.h"
#include "tasks/graph/data/pipeline.h"

namespace headrace::graph {
namespace {

constexpr int64_t kChunkValues = int64_t{1} << 21;
constexpr int64_t kItemsAlive = Pipeline<Batch>::kItemsAlive;
// What a table keeps for each index of a request.
constexpr int64_t kIndexBytes = 96;

struct TableSize {
  int64_t rows = 0;
  int64_t row_bytes = 1;

  int64_t bytes() const { return rows * row_bytes; }
  // A cache of the very least size would read a few rows at a time.
  int64_t least() const {
    return std::max(Table::least_ram_bytes(rows, row_bytes), std::min(bytes(), 4 * kMiB));
  }
  int64_t on_disk(int64_t ram_bytes) const { return ram_bytes < bytes() ? bytes() : 0; }
  Json homes(int64_t ram_bytes) const {
    return {{"ram_bytes", ram_bytes}, {"disk_bytes", on_disk(ram_bytes)}};
  }
};

// What one phase holds apart from its tables.
struct Needs {
  int64_t computed = 0;      // Tensors where it computes.
  int64_t host_tensors = 0;  // Tensors on the host, whatever the device.
  int64_t indices = 0;       // On the host, and some of them on the device too.

  int64_t workspace(bool on_gpu) const { return host_tensors + (on_gpu ? 0 : computed); }
  int64_t ram(bool on_gpu) const { return workspace(on_gpu) + indices; }
};

TableSize input_table(const GraphJob& job) {
  const std::optional<ArrayFile>& features = job.data.features();
  if (!features) return {job.data.nodes(), 4 * job.options.hidden};
  return {job.data.nodes(),
          job.network.shape().features * static_cast<int64_t>(c10::elementSize(features->type))};
}

// The rows as they are stored, and as fp32.
int64_t gathered_bytes(const GraphJob& job) {
  const std::optional<ArrayFile>& features = job.data.features();
  const bool converts = features && features->type != at::kFloat;
  return input_table(job).row_bytes + (converts ? 4 * job.network.shape().features : 0);
}

int64_t index_bytes(std::span<const HopSize> sizes, int64_t batches) {
  int64_t bytes = 0;
  for (const HopSize& size : sizes) bytes += batches * Hop::most_bytes(size);
  if (sizes.empty()) return bytes;
  return bytes + sampling_bytes(sizes[0][Domain::kTargets], sizes[0][Domain::kEdges]) +
         kIndexBytes * sizes[0][Domain::kNodes];
}

Needs training_needs(const GraphJob& job, bool runs_references) {
  const int64_t batches = job.options.full_graph ? 1 : kItemsAlive;
  Needs needs{.indices = index_bytes(job.trained, batches) + index_bytes(job.scored, batches)};
  for (const std::vector<HopSize>* sizes : {&job.trained, &job.scored}) {
    if (sizes->empty()) continue;
    needs.computed =
        std::max(needs.computed, job.network.step_bytes(*sizes, runs_references) +
                                     sizes->front()[Domain::kNodes] * gathered_bytes(job));
  }
  // The copies of a row that its update makes, or those of the weights that a checkpoint does.
  const int64_t updated = job.data.features() ? 0 : job.trained[0][Domain::kNodes];
  needs.host_tensors = job.options.hidden * updated * 9 * 4 + 2 * job.network.state_bytes();
  return needs;
}

Needs prediction_needs(const GraphJob& job, bool runs_references) {
  const NetworkShape& shape = job.network.shape();
  const ChunkLimits limits(shape, job.graph);
  const int64_t targets = std::min(limits.targets, job.graph.nodes());
  const int64_t edges = std::min(limits.edges, job.graph.edges()) + targets;
  const HopSize size =
      HopSize::at_most(std::min(edges, job.graph.nodes()), targets, edges, job.graph.relations());
  int64_t most = 0;
  for (const Program& program : job.network.layer().programs()) {
    most = std::max(most, Interpreter::most_bytes(program, size, false, runs_references));
  }
  const int64_t encoded = std::min(limits.encoded_nodes, job.graph.nodes());
  const int64_t row_bytes = 4 * shape.layer.in;
  return {std::max(most + size[Domain::kNodes] * row_bytes + 12 * targets * shape.classes,
                   encoded * (gathered_bytes(job) + 2 * row_bytes)),
          std::max(targets, encoded) * row_bytes, index_bytes({&size, 1}, kItemsAlive)};
}

void share_out_ram(GraphPlan& plan, int64_t room, const TableSize& edges, const TableSize& inputs,
                   const TableSize& moments) {
  // A batch reads a page of edges for each of its inner nodes only, so edges ask for less.
  const int64_t for_rows =
      std::clamp(room - std::clamp(room / 4, edges.least(), edges.bytes()),
                 inputs.least() + moments.least(), inputs.bytes() + moments.bytes());
  plan.edge_ram_bytes = std::min(room - for_rows, edges.bytes());
  plan.moment_ram_bytes =
      std::clamp(std::max(for_rows / 3 * 2, for_rows - inputs.bytes()), moments.least(),
                 std::min(moments.bytes(), for_rows - inputs.least()));
  plan.input_ram_bytes = std::min(for_rows - plan.moment_ram_bytes, inputs.bytes());
}

void check_disks(const GraphJob& job, const GraphPlan& plan, int64_t written_bytes) {
  const GraphOptions& options = job.options;
  const int64_t stored = std::ssize(list_checkpoints(job.folder.checkpoints()));
  const int64_t to_save =
      options.saves() ? std::max<int64_t>(options.kept_checkpoints() - stored, 0) + 1 : 0;
  const int64_t output = plan.output_bytes + to_save * plan.checkpoint_bytes;
  const bool together = volume_of(job.folder.scratch()).id == volume_of(job.folder.path()).id;
  if (options.disk_bytes && *options.disk_bytes < plan.scratch_bytes) {
    refuse("{}", describe_excess(plan.scratch_bytes, *options.disk_bytes));
  }
  const int64_t unwritten = plan.scratch_bytes - written_bytes;
  check_scratch(job.folder.scratch(), unwritten + (together ? output : 0));
  check_scratch(job.folder.path(), output);
}

}  // namespace

ChunkLimits::ChunkLimits(const NetworkShape& shape, const StoredGraph& graph)
    : encoded_nodes(
          ceil_div(kChunkValues, std::max({shape.features, shape.layer.in, int64_t{64}}))),
      targets(ceil_div(kChunkValues, std::max({4 * shape.layer.in, shape.classes, int64_t{256}}))),
      edges(
          std::max(kChunkValues / std::max<int64_t>(shape.layer.in, 64), graph.largest_degree())) {}

GraphPlan plan_graph(const GraphJob& job, const Hardware& hardware, const Budgets& budgets,
                     const Remarks& remarks) {
  const std::optional<ArrayFile>& features = job.data.features();
  const bool on_gpu = hardware.device.is_gpu;
  const TableSize edges{job.graph.pages(), job.graph.page_bytes()};
  const TableSize inputs = input_table(job);
  const TableSize hidden{job.data.nodes(), 4 * job.options.hidden};
  const TableSize moments{features ? 0 : hidden.rows, 2 * hidden.row_bytes};
  const Needs training = training_needs(job, hardware.device.runs_references);
  const Needs prediction = prediction_needs(job, hardware.device.runs_references);
  const int64_t state_bytes = job.network.state_bytes();

  GraphPlan plan{
      .workspace_bytes = std::max(training.workspace(on_gpu), prediction.workspace(on_gpu)),
      .device_bytes = !on_gpu ? 0
                              : state_bytes + std::max(training.computed + training.indices,
                                                       prediction.computed + prediction.indices),
      .written_ram_bytes = hidden.least(),
      .checkpoint_bytes = state_bytes + (features ? 0 : 3 * hidden.bytes()),
      .output_bytes = state_bytes / 4 + (features ? 1 : 2) * hidden.bytes() + 64 * hidden.rows};
  const int64_t always = budgets.baseline_bytes + kUncountedBytes + state_bytes;
  const int64_t fixed =
      always + std::max(training.ram(on_gpu), prediction.ram(on_gpu) + 2 * hidden.least());
  const int64_t vram_bytes = on_gpu ? plan.device_bytes + hardware.device.reserved_bytes : 0;
  try {
    check_memory(fixed + edges.least() + inputs.least() + moments.least(), vram_bytes, budgets);
  } catch (const InputError& error) {
    refuse("{} {} lowers it.", error.what(),
           job.options.full_graph ? "Leaving out --full-graph"
                                  : "A smaller --batch-nodes or --fanout");
  }
  share_out_ram(plan, budgets.ram_bytes - fixed, edges, inputs, moments);
  const int64_t predicting = always + prediction.ram(on_gpu) + plan.edge_ram_bytes;
  plan.layer_ram_bytes = std::min(budgets.ram_bytes - predicting,
                                  std::max(plan.input_ram_bytes, hidden.bytes()) + hidden.bytes());

  const bool copies_inputs = !features || features->column_major;
  const bool layers_fit =
      plan.layer_ram_bytes - hidden.bytes() >= std::max(plan.input_ram_bytes, hidden.bytes());
  plan.scratch_bytes =
      edges.bytes() + (copies_inputs ? inputs.on_disk(plan.input_ram_bytes) : 0) +
      std::max(moments.on_disk(plan.moment_ram_bytes), layers_fit ? 0 : 2 * hidden.bytes());
  check_disks(job, plan, edges.bytes());

  const int64_t tables = plan.edge_ram_bytes + plan.input_ram_bytes + plan.moment_ram_bytes;
  plan.json = to_json(budgets, hardware, remarks);
  plan.json.update(
      {{"task", "graph"},
       {"family", job.network.shape().layer.kind},
       {"precision", "fp32"},
       {"parameters", job.network.parameter_count() + (features ? 0 : hidden.bytes() / 4)},
       {"updates", job.steps},
       {"ram_bytes", std::max(fixed + tables, predicting + plan.layer_ram_bytes)},
       {"vram_bytes", vram_bytes},
       {"disk_bytes", plan.scratch_bytes},
       {"checkpoint_bytes", plan.checkpoint_bytes},
       {"largest_batch",
        {{"labelled_nodes", job.trained.back()[Domain::kTargets]},
         {"nodes", job.trained.front()[Domain::kNodes]},
         {"bytes", training.computed + training.indices}}},
       {"placement",
        {{"edges", edges.homes(plan.edge_ram_bytes)},
         {features ? "features" : "embeddings", inputs.homes(plan.input_ram_bytes)}}}});
  if (!features) plan.json["placement"]["moments"] = moments.homes(plan.moment_ram_bytes);
  return plan;
}

}  // namespace headrace::graph
