#pragma once

#include "support/basics.h"
#include "tasks/graph/network/network.h"

namespace headrace::graph {

// A layer of each kind in turn, with edges, weights and an input for it.
struct LayerCase {
  LayerCase(Dice& dice, int number) {
    constexpr std::array kKinds = {"sage", "gat", "rgcn", "rgat", "hgt"};
    const int kind = number % 5;
    const int64_t heads = kind == 0 || kind == 2 ? 1 : dice.between(1, 3);
    const int64_t out = heads * dice.between(1, 40);
    shape = {kKinds.at(kind), dice.flip() ? out : dice.between(1, 90), out, heads,
             kind < 2 ? 1 : dice.between(1, 6)};
    const int64_t nodes = dice.between(2, 60);
    const int64_t targets = dice.between(1, nodes);
    std::array<std::vector<int64_t>, 3> columns;
    for (int64_t left = dice.between(1, 300); left > 0; --left) {
      columns[0].push_back(dice.between(0, nodes - 1));
      columns[1].push_back(dice.between(0, targets - 1));
      columns[2].push_back(dice.between(0, shape.relations - 1));
    }
    edges = sort_edges({nodes, targets, shape.relations, columns[0], columns[1], columns[2]});
    const auto random = [&](const Shape& sizes, double spread) {
      Tensor values = to_tensor({}, c10::kCPU).new_empty(sizes, at::kFloat);
      fill_uniform(values, 0, spread, dice.between(0, 1000000), 0);
      return values;
    };
    x = random({nodes, shape.in}, 1);
    d_out = random({targets, out}, 1);
    const Layer layer(shape);
    for (const LayerParameter& parameter : layer.parameters()) {
      parameters.push_back(random(parameter.shape, 0.3));
      parameters_again.push_back(parameters.back().clone());
    }
  }

  // The result, and the gradients of x and of the parameters.
  std::vector<Tensor> run(const Layer& layer, const Program& program, c10::Device device) const {
    std::vector<Tensor> weights;
    std::vector<Tensor> all(2);
    for (const Tensor& parameter : parameters) {
      weights.push_back(parameter.to(device));
      all.push_back(weights.back().new_zeros(parameter.sizes()));
    }
    Interpreter interpreter(program, layer.make_hop(edges, device), weights);
    all[0] = interpreter.forward(x.to(device), true);
    all[1] = interpreter.backward(d_out.to(device), std::span(all).subspan(2), true);
    return all;
  }

  LayerShape shape;
  EdgeList edges;
  Tensor x;
  Tensor d_out;
  std::vector<Tensor> parameters;
  std::vector<Tensor> parameters_again;  // For gradients that are not looked at.
};

inline void expect_all_near(const std::vector<Tensor>& actual,
                            const std::vector<Tensor>& expected) {
  for (size_t i = 0; i < expected.size(); ++i) {
    EXPECT_LE(actual[i].cpu().sub(expected[i]).abs().max().item<double>(),
              3e-5 * std::max(expected[i].abs().max().item<double>(), 1.0))
        << "tensor " << i;
  }
}

}  // namespace headrace::graph
