#include <ATen/ops/arange.h>
#include <ATen/ops/randint.h>

#include "gpu/on_card.h"
#include "support/random_graph.h"
#include "tasks/graph/graph_run.h"

namespace headrace::graph {
namespace {

using CudaKernels = OnCard;
using CudaGraphs = OnCard;

TEST_F(CudaKernels, GatherFromATableInRamOrOnDisk) {
  for (const int64_t width : {1, 6, 100, 128, 1001}) {
    for (const bool on_disk : {false, true}) {
      const int64_t count = 200'000 / (width + 4);
      Tensor rows = at::randint(256, {count, width}, at::kByte);
      TableOptions options{.disk = folder_.path()};
      if (on_disk) options.ram_bytes = Table::least_ram_bytes(count, width) + 20 * kKiB;
      Table table(rows, options);
      for (int turn = 0; turn < 2; ++turn) {
        const Tensor indices = at::randint(count, {37}, at::kLong);
        const Tensor gathered = table.gather(indices.to(card_));
        const Tensor expected = rows.index_select(0, indices);
        // A change must wait for the card to have read the rows.
        table.write(at::arange(count, at::kLong), rows.random_());
        EXPECT_EQ(gathered.device(), card_);
        EXPECT_TRUE(gathered.cpu().equal(expected)) << width << " " << on_disk;
      }
      EXPECT_THAT([&] { table.gather(to_tensor(std::array{count}, card_)); },
                  throws<IndexError>("out of range"));
    }
  }
}

TEST_F(CudaKernels, RunEachGraphLayerAsTheCpuDoes) {
  Dice dice(3);
  for (int kind = 0; kind < 5; ++kind) {
    const LayerCase example(dice, kind);
    const Layer layer(example.shape);
    for (const Program* program : {&layer.programs().front(), &layer.programs().back()}) {
      SCOPED_TRACE(program->describe());
      expect_all_near(example.run(layer, *program, card_), example.run(layer, *program, c10::kCPU));
    }
  }
}

TEST_F(CudaGraphs, TrainAndPredictAsOnTheCpu) {
  std::map<std::string, Json> summaries;
  for (const char* device : {"cpu", "cuda"}) {
    GraphOptions options;
    options.device = device;
    options.out = folder_.path() / device;
    options.steps = 2;
    options.learning_rate = 0.01;
    options.layer = "rgat";
    options.hidden = 8;
    GraphRun run(options);
    Dice dice(0);
    for (int edge = 0; edge < 90; ++edge) {
      run.data().add_edge(std::to_string(edge % 30), dice.flip() ? "a" : "b",
                          std::to_string(dice.between(0, 29)));
    }
    for (int node = 0; node < 30; ++node) {
      run.data().add_label(std::to_string(node), dice.flip() ? "x" : "y", std::nullopt);
    }
    run.data().finish();
    summaries[device] = Json::parse(run.run([](const std::string&) { return false; }));
  }
  for (const char* key : {"loss", "eval_loss", "test_loss"}) {
    EXPECT_NEAR(summaries["cuda"].at(key), summaries["cpu"].at(key), 1e-3) << key;
  }
}

}  // namespace
}  // namespace headrace::graph
