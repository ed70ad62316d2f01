#pragma once

#include "ops/linear/weight.h"

// Row look-ups, through the gather that tables use.
namespace headrace {

// The id that each row of a matrix looks up. They are sorted on the host, so that finding the rows
// of a tile asks the device nothing.
class Lookup {
 public:
  struct Range {
    Tensor rows;
    Tensor ids;
  };

  Lookup(std::span<const int64_t> ids, c10::Device device);

  int64_t size() const { return std::ssize(sorted_); }
  // Of the ids from `low` up to `high`, which is left out. Equal ids are in the order of their
  // rows.
  Range between(int64_t low, int64_t high) const;

 private:
  std::vector<int32_t> sorted_;
  Range all_;
};

// The rows of a table from `first_id` on. Ids outside it are left to other tiles.
struct TableTile {
  Weight weight;
  int64_t first_id = 0;
  // Of what is looked up. It is first rounded to the rows' type, as it was when models were
  // trained.
  float scale = 1;
};

// Writes the rows of `out` whose ids are in the tile.
void embed(const TableTile& tile, const Lookup& lookup, const Tensor& out);

// Adds those rows of d_out to the tile's sink, on a CPU in order. Rows whose id is `frozen_id` add
// nothing.
void embed_backward(const TableTile& tile, const Lookup& lookup, const Tensor& d_out,
                    std::optional<int64_t> frozen_id = std::nullopt);

}  // namespace headrace
