#include <set>

#include "base/sizes.h"
#include "ops/kernel_choice.h"
#include "ops/workspace.h"
#include "support/random_graph.h"
#include "tasks/graph/data/sampler.h"

namespace headrace::graph {
namespace {

TEST(GraphPasses, EveryAlternativeGivesTheReferencesResultWithinItsMemory) {
  Dice dice(0);
  for (int trial = 0; trial < 15; ++trial) {
    const LayerCase example(dice, trial);
    const Layer plain(example.shape, {false, false});
    std::vector<Tensor> expected;
    {
      const KernelScope references(nullptr);
      expected = example.run(plain, plain.programs()[0], c10::kCPU);
    }
    for (const bool compact : {false, true}) {
      const Layer layer(example.shape, {compact, true});
      EXPECT_GE(layer.programs().size(), 2);
      for (const Program& program : layer.programs()) {
        SCOPED_TRACE(program.describe());
        expect_all_near(example.run(layer, program, c10::kCPU), expected);

        const std::shared_ptr<Hop> hop = layer.make_hop(example.edges, c10::kCPU);
        Interpreter::prepare(program, *hop, true);
        Budget budget("RAM", kGiB);
        Workspace workspace(budget);
        const Workspace::Scope scope(workspace);
        Interpreter interpreter(program, hop, example.parameters);
        interpreter.backward(interpreter.forward(example.x, true), example.parameters_again, false);
        EXPECT_LE(workspace.high_water_bytes(),
                  Interpreter::most_bytes(program, hop->size(), true, false) + 4 * kKiB);
      }
    }
  }
}

using EdgeSet = std::set<std::array<int64_t, 3>>;  // Target, relation and source.

struct StoredExample {
  StoredExample(Dice& dice, int64_t nodes, int64_t edges, bool directed) {
    for (int64_t node = 0; node < nodes; ++node) data.add_node(std::to_string(node), "a list");
    for (int64_t edge = 0; edge < edges; ++edge) {
      const int64_t source = dice.between(0, nodes - 1);
      const int64_t target = dice.between(0, dice.flip() ? 3 : nodes - 1);
      data.add_edge(std::to_string(source), std::to_string(edge % 3), std::to_string(target));
      all.insert({target, edge % 3, source});
      if (!directed) all.insert({source, edge % 3 + 3, target});
    }
    for (const char* node : {"0", "1"}) data.add_label(node, node, "train");
    data.finish();
    graph =
        std::make_unique<StoredGraph>(data, GraphForm{directed}, folder.path(), 0, [](double) {});
    graph->open({Table::least_ram_bytes(graph->pages(), graph->page_bytes())});
  }

  EdgeSet sample(std::vector<int64_t> nodes, int64_t fanout, uint64_t seed) const {
    const EdgeList list = sample_edges(*graph, nodes, fanout, seed);
    EXPECT_EQ(std::set(nodes.begin(), nodes.end()).size(), list.nodes);
    std::vector<std::array<int64_t, 3>> edges;
    for (int64_t target = 0; target < list.targets(); ++target) {
      EXPECT_EQ(list.starts[target + 1] - list.starts[target],
                std::min(graph->degree(nodes[target]), fanout));
      for (int32_t edge = list.starts[target]; edge < list.starts[target + 1]; ++edge) {
        edges.push_back({nodes[target], list.types[edge], nodes[list.sources[edge]]});
      }
    }
    EXPECT_EQ(std::ranges::adjacent_find(edges, std::greater_equal()), edges.end());
    return {edges.begin(), edges.end()};
  }

  TempFolder folder;
  GraphData data{folder.path(), std::nullopt, std::nullopt};
  EdgeSet all;
  std::unique_ptr<StoredGraph> graph;
};

TEST(StoredGraph, HoldsEachEdgeOnceWhenSortedInPartsAndReadThroughACache) {
  Dice dice(1);
  for (const int64_t nodes : {5, 200, 20000}) {
    const StoredExample example(dice, nodes, 2 * nodes + 500, nodes == 200);
    std::vector<int64_t> every(nodes);
    for (int64_t node = 0; node < nodes; ++node) every[node] = node;
    EXPECT_EQ(example.sample(every, kAllNeighbours, 0), example.all);
    EXPECT_TRUE(std::ranges::includes(example.all, example.sample(every, 2, 0)));
  }
}

TEST(Sampler, DrawsEachEdgeEquallyOften) {
  constexpr int kDraws = 4000;
  Dice dice(2);
  const StoredExample example(dice, 40, 200, true);
  std::map<EdgeSet::key_type, int> counts;
  for (int seed = 0; seed < kDraws; ++seed) {
    for (const auto& edge : example.sample({2}, 7, seed)) ++counts[edge];
  }
  ASSERT_EQ(counts.size(), example.graph->degree(2));
  const double mean = kDraws * 7.0 / static_cast<double>(counts.size());
  for (const auto& [edge, count] : counts) EXPECT_NEAR(count, mean, 4 * std::sqrt(mean));
}

}  // namespace
}  // namespace headrace::graph
