#include "tasks/graph/prediction.h"

#include <ATen/ops/arange.h>

#include <numeric>

#include "io/atomic_folder.h"

namespace headrace::graph {
namespace {

struct Chunk {
  Tensor nodes;
  std::shared_ptr<Hop> hop;
};

// The rows of predictions.csv, and the scores of those that have a label.
class Verdicts {
 public:
  Verdicts(const GraphData& data, const File& file) : data_(data), file_(file) {
    file_.append("node,prediction,confidence,label,split\n");
  }

  void add(int64_t first, const Tensor& logits) {
    const Tensor logs = logits.log_softmax(1).cpu();
    std::string text;
    for (int64_t row = 0; row < logs.size(0); ++row) {
      const std::span own(logs.data_ptr<float>() + row * logs.size(1), logs.size(1));
      const auto node = static_cast<int32_t>(first + row);
      const auto best = static_cast<int32_t>(std::ranges::max_element(own) - own.begin());
      const int32_t label = data_.label_of(node);
      const auto split = static_cast<size_t>(data_.split_of(node));
      if (label != Names::kAbsent) scores_.at(split) += {1, best == label ? 1 : 0, -own[label]};
      fmt::format_to(
          std::back_inserter(text), "{},{},{:.6f},{},{}\n", to_cell(data_.node_name(node)),
          to_cell(data_.classes()[best]), std::exp(own[best]),
          label != Names::kAbsent ? to_cell(data_.classes()[label]) : "", kSplitNames.at(split));
    }
    file_.append(text);
  }

  Json scores() const {
    Json all = Json::object();
    for (size_t split = 1; split < scores_.size(); ++split) {
      all.update(scores_.at(split).to_json(fmt::format("{}_", kSplitNames.at(split))));
    }
    return all;
  }

 private:
  const GraphData& data_;
  const File& file_;
  std::array<NodeScore, kSplitNames.size()> scores_;
};

using Parts = GraphTask::Parts;

std::vector<int64_t> chunk_starts(const Parts& parts, int64_t layer) {
  const StoredGraph& graph = parts.source.graph;
  const ChunkLimits limits(parts.network.shape(), graph);
  std::vector<int64_t> starts{0};
  for (int64_t node = 1; node < graph.nodes(); ++node) {
    const int64_t edges = graph.first_edge(node + 1) - graph.first_edge(starts.back());
    const int64_t nodes = node - starts.back();
    if (layer < 0 ? nodes == limits.encoded_nodes
                  : nodes == limits.targets || edges > limits.edges) {
      starts.push_back(node);
    }
  }
  starts.push_back(graph.nodes());
  return starts;
}

// Layer -1 is the encoder. `take` gets the rows of the nodes from `first` on.
void sweep(const Parts& parts, int64_t layer, Table& inputs,
           const std::function<void(int64_t first, const Tensor& rows)>& take) {
  const Batches::Source& source = parts.source;
  const std::vector<int64_t> starts = chunk_starts(parts, layer);
  const auto make = [&](int64_t index) {
    std::vector<int64_t> nodes(starts[index + 1] - starts[index]);
    std::iota(nodes.begin(), nodes.end(), starts[index]);
    std::shared_ptr<Hop> hop;
    if (layer >= 0) {
      hop = source.layer.make_hop(sample_edges(source.graph, nodes, kAllNeighbours, 0),
                                  source.device);
      Interpreter::prepare(source.layer.program_for(hop->size()), *hop, false);
    }
    return std::make_shared<const Chunk>(Chunk{to_tensor(nodes, c10::kCPU), std::move(hop)});
  };
  const int64_t count = std::ssize(starts) - 1;
  Pipeline<Chunk> chunks(0, count, make, inputs);
  parts.reporter.narrow_to(layer + 1, source.options.layers + 1);
  for (int64_t index = 0; index < count; ++index) {
    parts.reporter.progress_or_stop(static_cast<double>(index) / static_cast<double>(count));
    const auto [chunk, rows] = chunks.next(source.device);
    take(starts[index], layer < 0 ? parts.network.encode(as_inputs(rows))
                                  : parts.network.apply_layer(layer, rows, chunk->hop));
  }
}

// A table that is written in order needs little cache, so it gets its share only when it is read.
std::unique_ptr<Table> sweep_into_table(const Parts& parts, int64_t layer,
                                        std::unique_ptr<Table> inputs) {
  const GraphOptions& options = parts.source.options;
  const GraphPlan& plan = parts.plan;
  const int64_t bytes = inputs->size() * options.hidden * 4;
  const bool fits =
      bytes + std::max(inputs->ram_bytes(), plan.written_ram_bytes) <= plan.layer_ram_bytes;
  auto outputs =
      std::make_unique<Table>(Shape{inputs->size(), options.hidden}, at::kFloat,
                              TableOptions{.ram_bytes = fits ? bytes : plan.written_ram_bytes,
                                           .disk = parts.folder.scratch(),
                                           .make_disk = options.make_disk});
  sweep(parts, layer, *inputs, [&](int64_t first, const Tensor& rows) {
    outputs->write(at::arange(first, first + rows.size(0), at::kLong), rows);
  });
  inputs.reset();
  outputs->resize_cache(plan.layer_ram_bytes - plan.written_ram_bytes);
  return outputs;
}

}  // namespace

Json predict(const GraphTask::Parts& parts) {
  std::unique_ptr<Table> inputs = std::move(parts.inputs);
  parts.reporter.begin("predict");
  const int64_t last = parts.source.options.layers - 1;
  for (int64_t layer = parts.source.data.features() ? -1 : 0; layer < last; ++layer) {
    inputs = sweep_into_table(parts, layer, std::move(inputs));
  }
  Json scores;
  const std::filesystem::path path = parts.folder.path() / RunFolder::kEmbeddingsName;
  replace_file(parts.folder.path() / RunFolder::kPredictionsName, [&](const File& predictions) {
    Verdicts verdicts(parts.source.data, predictions);
    replace_file(path, [&](const File& embeddings) {
      embeddings.append(array_header(path, inputs->shape_of(inputs->size()), at::kFloat));
      sweep(parts, last, *inputs, [&](int64_t first, const Tensor& rows) {
        const Tensor on_host = rows.cpu();
        embeddings.append({static_cast<const char*>(on_host.data_ptr()), on_host.nbytes()});
        verdicts.add(first, parts.network.classify(rows));
      });
    });
    scores = verdicts.scores();
  });
  return scores;
}

}  // namespace headrace::graph
