#pragma once

#include "tasks/graph/network/hop.h"

// The relational IR. A layer is written as its paper has it, with a message for each edge. The
// passes find cheaper programs for the same result, and the interpreter runs one.
namespace headrace::graph {

// The index of a node in its program.
using Value = int32_t;
inline constexpr Value kNoValue = -1;

enum class Op : uint8_t {
  kInput,
  kTargets,  // The targets' rows of a matrix for all nodes.
  kProduct,  // (rows, weights). This is the typed product.
  kSum,      // (values, keys, queries, term, term). This is the edge traversal.
  kAdd,
  kBias,  // (rows, weights)
  kGelu,
  kBlend,  // (new, old, weights): the sigmoid of that one weight is the new rows' share.
  // These make weights.
  kParameter,
  kTranspose,
  kCompose,  // (first, second): one stack that does the work of both.
  kScale,    // (weights, factors): each block times its own factor, and times a constant.
};

// The share of each edge in its target's sum.
enum class Weighting : uint8_t {
  kMean,
  kRelationMean,  // The mean within each relation, and the sum of those.
  kSoftmax,       // Of leaky_relu(keys . queries + terms), for each head.
};

// For each type, `blocks` matrices along a diagonal.
struct StackShape {
  int64_t types = 1;
  int64_t blocks = 1;
  int64_t in = 1;
  int64_t out = 1;

  int64_t values() const { return types * blocks * in * out; }
  std::array<int64_t, 4> sizes() const { return {types, blocks, in, out}; }
};

struct Node {
  using Inputs = std::array<Value, 5>;

  Op op = Op::kInput;
  Domain domain = Domain::kWeights;
  Inputs inputs{kNoValue, kNoValue, kNoValue, kNoValue, kNoValue};
  int64_t width = 0;  // Of rows.
  StackShape stack;   // Of weights.
  int32_t parameter = 0;
  Weighting weighting = Weighting::kMean;
  int64_t heads = 1;
  float factor = 1;  // The slope of kSum, or the constant of kScale.
};

struct Attention {
  int64_t heads = 1;
  Value keys = kNoValue;
  Value queries = kNoValue;
  std::array<Value, 2> terms{kNoValue, kNoValue};
  float slope = 1;
};

// Each node comes after its inputs. The first is the input, and the last is the result.
class Program {
 public:
  static constexpr Value kInput = 0;

  explicit Program(int64_t input_width);

  const Node& operator[](Value value) const { return nodes.at(value); }
  Value size() const { return static_cast<Value>(nodes.size()); }
  // How many times each is an input.
  std::vector<int> count_uses() const;
  // A line for each node.
  std::string describe() const;

  Value append(const Node& node);

  Value targets(Value rows);
  // Untyped weights on each row, where it is.
  Value product(Value rows, Value weights);
  // The weights of each edge's relation, on the row that the edge stands for.
  Value on_edges(Value rows, Value weights);
  Value mean(Value values, Weighting weighting = Weighting::kMean);
  Value attend(const Attention& attention, Value values);
  Value add(Value a, Value b);
  Value biased(Value rows, Value bias);
  Value gelu(Value rows);
  Value blend(Value fresh, Value old, Value gate);

  Value parameter(int32_t index, const StackShape& shape);
  Value transposed(Value weights);
  // `first` has one block, and `second` one type.
  Value composed(Value first, Value second);
  Value scaled(Value weights, Value factors, float constant);

  std::vector<Node> nodes;

 private:
  void expect_alike(Value a, Value b) const;
  Value append_rows(Op op, Domain domain, int64_t width, std::initializer_list<Value> inputs);
  Value append_weights(Op op, const StackShape& shape, std::initializer_list<Value> inputs);
};

}  // namespace headrace::graph
