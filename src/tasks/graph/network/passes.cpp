#include "tasks/graph/network/passes.h"

#include "base/sizes.h"

namespace headrace::graph {
namespace {

// If it applies to `node`, it appends the nodes that take its place, and returns true.
using Rule = bool (*)(Program& program, Node node);

// The product that `value` is, if its weights keep each of the heads to itself.
std::optional<Node> product_by_head(const Program& program, Value value, int64_t heads) {
  if (value == kNoValue || program[value].op != Op::kProduct) return std::nullopt;
  const Node& product = program[value];
  if (program[product.inputs[0]].domain != Domain::kNodes) return std::nullopt;
  if (heads > 1 && program[product.inputs[1]].stack.blocks != heads) return std::nullopt;
  return product;
}

// (x A) B = x (A B)
bool compose_weights(Program& program, Node outer) {
  if (outer.op != Op::kProduct) return false;
  const Node inner = program[outer.inputs[0]];
  if (inner.op != Op::kProduct || inner.domain != outer.domain) return false;
  if (program[inner.inputs[1]].stack.blocks > 1) return false;
  if (program[outer.inputs[1]].stack.types > 1) return false;
  outer.inputs[1] = program.composed(inner.inputs[1], outer.inputs[1]);
  outer.inputs[0] = inner.inputs[0];
  program.append(outer);
  return true;
}

// sum(a x W) = sum(a x) W, for each relation
bool sum_first(Program& program, Node sum) {
  if (sum.op != Op::kSum) return false;
  const std::optional<Node> product = product_by_head(program, sum.inputs[0], sum.heads);
  if (!product) return false;
  const Value weights = product->inputs[1];
  sum.inputs[0] = product->inputs[0];
  sum.width = program[sum.inputs[0]].width;
  if (program[weights].stack.types > 1) sum.domain = Domain::kTargetPairs;
  const Value result = program.product(program.append(sum), weights);
  program.nodes[result].domain = Domain::kTargets;
  return true;
}

// (k W) . q = k . (q W^T)
bool move_to_queries(Program& program, Node sum) {
  if (sum.op != Op::kSum) return false;
  const std::optional<Node> keys = product_by_head(program, sum.inputs[1], sum.heads);
  if (!keys || program[sum.inputs[2]].domain != Domain::kTargets) return false;
  sum.inputs[1] = keys->inputs[0];
  sum.inputs[2] = program.on_edges(sum.inputs[2], program.transposed(keys->inputs[1]));
  program.append(sum);
  return true;
}

Node renumbered(Node node, const std::vector<Value>& numbers) {
  for (Value& input : node.inputs) input = input == kNoValue ? input : numbers[input];
  return node;
}

Program without_dead_nodes(const Program& program) {
  std::vector<bool> is_live(program.size());
  is_live.back() = true;
  for (Value value = program.size() - 1; value > 0; --value) {
    for (const Value input : program[value].inputs) {
      if (is_live[value] && input != kNoValue) is_live[input] = true;
    }
  }
  Program live(program[Program::kInput].width);
  std::vector<Value> numbers(program.size());
  for (Value value = 1; value < program.size(); ++value) {
    if (is_live[value]) numbers[value] = live.append(renumbered(program[value], numbers));
  }
  return live;
}

std::optional<Program> rewritten(const Program& program, Value site, Rule rule) {
  Program result(program[Program::kInput].width);
  std::vector<Value> numbers(program.size());
  for (Value value = 1; value < program.size(); ++value) {
    const Node node = renumbered(program[value], numbers);
    if (value != site) {
      result.append(node);
    } else if (!rule(result, node)) {
      return std::nullopt;
    }
    numbers[value] = result.size() - 1;
  }
  return without_dead_nodes(result);
}

void compact(Program& program) {
  for (Node& node : program.nodes) {
    if (node.domain != Domain::kEdges) continue;
    node.domain = program[node.inputs[0]].domain;
    if (node.op != Op::kProduct || program[node.inputs[1]].stack.types == 1) continue;
    if (node.domain == Domain::kNodes) node.domain = Domain::kSourcePairs;
    if (node.domain == Domain::kTargets) node.domain = Domain::kTargetPairs;
  }
}

}  // namespace

std::vector<Program> alternatives(const Program& program, const Passes& passes) {
  std::vector<Program> all{program};
  for (size_t next = 0; next < all.size() && passes.reorder; ++next) {
    for (Value site = 1; site < all[next].size(); ++site) {
      for (const Rule rule : {compose_weights, sum_first, move_to_queries}) {
        std::optional<Program> other = rewritten(all[next], site, rule);
        if (!other || std::ranges::count(all, other->describe(), &Program::describe) > 0) continue;
        all.push_back(std::move(*other));
      }
    }
  }
  if (passes.compact) std::ranges::for_each(all, compact);
  return all;
}

double estimate_cost(const Program& program, const HopSize& size) {
  constexpr int64_t kVectorValues = 16;
  // Three products, at two vectors a cycle.
  constexpr double kTermCycles = 3.0 / (2 * kVectorValues);
  // A value and its gradient are each written to memory and read back.
  constexpr double kStoredCycles = 1;
  constexpr double kVisitedCycles = 0.3;
  double cycles = 0;
  for (const Node& node : program.nodes) {
    const auto spend = [&](double each, int64_t count, int64_t times = 1) {
      cycles += each * static_cast<double>(count) * static_cast<double>(times);
    };
    if (node.op == Op::kProduct || node.op == Op::kCompose) {
      const Node& left = program[node.inputs[0]];
      const StackShape& stack = program[node.inputs[1]].stack;
      const int64_t items = node.op == Op::kCompose ? left.stack.types * left.stack.in
                                                    : size[std::max(node.domain, left.domain)];
      spend(kTermCycles, items, stack.blocks * stack.in * round_up(stack.out, kVectorValues));
      spend(kVisitedCycles, items, stack.blocks * (stack.in + stack.out));
    }
    for (const Value input : node.inputs) {
      if (node.op != Op::kSum || input == kNoValue) continue;
      spend(kVisitedCycles, size[Domain::kEdges], program[input].width);
    }
    if (node.op == Op::kProduct || node.op == Op::kSum) {
      spend(kStoredCycles, size[node.domain], node.width);
    }
  }
  return cycles;
}

}  // namespace headrace::graph
