#pragma once

#include "formats/panels.h"
#include "kernels/matrix.h"

// The arguments of the two kernels that graph layers are lowered to. All values are fp32.
namespace headrace {

// The items from `begin` up to `end`, which have one type. They are from 1 to kMaxRunItems.
struct ItemRun {
  int32_t type = 0;
  int32_t begin = 0;
  int32_t end = 0;
};

inline constexpr int32_t kMaxRunItems = 1024;

// [types, blocks, in, out]: for each type, the blocks along the diagonal of a matrix. One of the
// last two strides is 1.
struct MatrixStack {
  float* data = nullptr;
  int64_t blocks = 1;
  int64_t in = 0;
  int64_t out = 0;
  int64_t type_stride = 0;
  int64_t block_stride = 0;
  int64_t in_stride = 0;
  int64_t out_stride = 1;

  HEADRACE_ANYWHERE float* at(int64_t type, int64_t block, int64_t row, int64_t col) const {
    return data + type * type_stride + block * block_stride + row * in_stride + col * out_stride;
  }
};

// The rows that items or edges stand for. Without `rows`, each has the row of its own number.
struct IndexedRows {
  float* data = nullptr;
  int64_t stride = 0;
  const int32_t* rows = nullptr;

  HEADRACE_ANYWHERE int64_t row_of(int64_t item) const {
    return rows != nullptr ? rows[item] : item;
  }
  HEADRACE_ANYWHERE float* of(int64_t item) const { return data + row_of(item) * stride; }
};

// y(i) = x(i) W[type(i)]. For the gradient, each run's own matrix of `weights`, which is
// contiguous, becomes the sum of x(i)^T y(i).
struct StackedArgs {
  IndexedRows x;
  IndexedRows y;
  MatrixStack weights;
  const ItemRun* runs = nullptr;
  int64_t run_count = 0;
  bool adds = false;  // It must, if `y` has indices.
};

// Each group of edges adds up its values, of which each head has an equal share of the columns and
// a weight of its own. With terms or keys, the weights are first computed: they are the softmax
// over the group of leaky_relu(terms + keys . queries).
struct TraversalArgs {
  int64_t groups = 0;
  const int32_t* starts = nullptr;  // Of each group in `order`, and then the number of edges.
  const int32_t* order = nullptr;  // Absent: by their numbers. It is absent where there are scores.
  int64_t heads = 1;
  IndexedRows terms[2];  // A value for each head.
  IndexedRows keys;
  IndexedRows queries;
  int64_t key_width = 0;  // Of a head.
  float slope = 1;
  float* weights = nullptr;  // [edges, heads]. Absent: all are 1.
  IndexedRows values;
  int64_t value_width = 0;  // Of a head.
  // With `rows`, neighbouring edges of a group that name one row are summed into it. Without, each
  // group has the row of its number.
  IndexedRows sums;
  bool adds = false;

  HEADRACE_ANYWHERE bool has_scores() const {
    return terms[0].data != nullptr || keys.data != nullptr;
  }
  HEADRACE_ANYWHERE int64_t edge_at(int64_t place) const {
    return order != nullptr ? order[place] : place;
  }
  HEADRACE_ANYWHERE float* sum_of(int64_t group, int64_t edge) const {
    return sums.of(sums.rows != nullptr ? edge : group);
  }
  // Where the edges from `place` on stop sharing a row of `sums`.
  HEADRACE_ANYWHERE int64_t end_of_sum(int64_t place, int64_t end) const {
    if (sums.rows == nullptr) return end;
    const int32_t row = sums.rows[place];
    while (place < end && sums.rows[place] == row) ++place;
    return place;
  }
  HEADRACE_ANYWHERE float terms_of(int64_t edge, int64_t head) const {
    const float first = terms[0].data != nullptr ? terms[0].of(edge)[head] : 0;
    return terms[1].data != nullptr ? first + terms[1].of(edge)[head] : first;
  }
};

}  // namespace headrace
