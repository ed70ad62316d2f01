#include "tasks/graph/prediction.h"

#include <ATen/ops/arange.h>

#include <numeric>

#include "io/atomic_folder.h"
#include "tasks/graph/data/pipeline.h"
#include "tasks/graph/node_trainer.h"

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

}  // namespace

Prediction::Prediction(const Parts& parts)
    : parts_(parts), limits_(parts.network.shape(), parts.source.graph) {}

std::vector<int64_t> Prediction::chunk_starts(int64_t layer) const {
  const StoredGraph& graph = parts_.source.graph;
  std::vector<int64_t> starts{0};
  for (int64_t node = 1; node < graph.nodes(); ++node) {
    const int64_t edges = graph.first_edge(node + 1) - graph.first_edge(starts.back());
    const int64_t nodes = node - starts.back();
    if (layer < 0 ? nodes == limits_.encoded_nodes
                  : nodes == limits_.targets || edges > limits_.edges) {
      starts.push_back(node);
    }
  }
  starts.push_back(graph.nodes());
  return starts;
}

void Prediction::sweep(int64_t layer, Table& inputs, const Take& take) {
  const Batches::Source& source = parts_.source;
  const std::vector<int64_t> starts = chunk_starts(layer);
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
  parts_.reporter.narrow_to(layer + 1, source.options.layers + 1);
  for (int64_t index = 0; index < count; ++index) {
    parts_.reporter.progress_or_stop(static_cast<double>(index) / static_cast<double>(count));
    const auto [chunk, rows] = chunks.next(source.device);
    take(starts[index], layer < 0 ? parts_.network.encode(as_inputs(rows))
                                  : parts_.network.apply_layer(layer, rows, chunk->hop));
  }
}

// A table that is written in order needs little cache, so it gets its share only when it is read.
std::unique_ptr<Table> Prediction::sweep_into_table(int64_t layer, std::unique_ptr<Table> inputs) {
  const GraphOptions& options = parts_.source.options;
  const GraphPlan& plan = parts_.plan;
  const int64_t bytes = inputs->size() * options.hidden * 4;
  const bool fits =
      bytes + std::max(inputs->ram_bytes(), plan.written_ram_bytes) <= plan.layer_ram_bytes;
  auto outputs =
      std::make_unique<Table>(Shape{inputs->size(), options.hidden}, at::kFloat,
                              TableOptions{.ram_bytes = fits ? bytes : plan.written_ram_bytes,
                                           .disk = parts_.folder.scratch(),
                                           .make_disk = options.make_disk});
  sweep(layer, *inputs, [&](int64_t first, const Tensor& rows) {
    outputs->write(at::arange(first, first + rows.size(0), at::kLong), rows);
  });
  inputs.reset();
  outputs->resize_cache(plan.layer_ram_bytes - plan.written_ram_bytes);
  return outputs;
}

Json Prediction::write(std::unique_ptr<Table> inputs) {
  parts_.reporter.begin("predict");
  const int64_t last = parts_.source.options.layers - 1;
  for (int64_t layer = parts_.source.data.features() ? -1 : 0; layer < last; ++layer) {
    inputs = sweep_into_table(layer, std::move(inputs));
  }
  Json scores;
  const std::filesystem::path path = parts_.folder.path() / RunFolder::kEmbeddingsName;
  replace_file(parts_.folder.path() / RunFolder::kPredictionsName, [&](const File& predictions) {
    Verdicts verdicts(parts_.source.data, predictions);
    replace_file(path, [&](const File& embeddings) {
      embeddings.append(array_header(path, inputs->shape_of(inputs->size()), at::kFloat));
      sweep(last, *inputs, [&](int64_t first, const Tensor& rows) {
        const Tensor on_host = rows.cpu();
        embeddings.append({static_cast<const char*>(on_host.data_ptr()), on_host.nbytes()});
        verdicts.add(first, parts_.network.classify(rows));
      });
    });
    scores = verdicts.scores();
  });
  return scores;
}

}  // namespace headrace::graph
