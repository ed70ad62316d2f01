#pragma once

#include <algorithm>
#include <vector>

#include "kernels/cpu/simd.h"

// Which queries of a step are attended to together.
namespace headrace::cpu::HEADRACE_ISA {

// For any one key head: a part of a sequence's queries, or all those of some neighbours whose first
// keys lie in the same blocks.
struct QueryBundle {
  int64_t first = 0;
  int64_t count = 0;
  int64_t shared_keys = 0;
};

// The first row after this one that is of another sequence, or `end`.
inline int64_t end_of_run(const PagedArgs& args, int64_t row, int64_t end) {
  const int32_t table = args.rows[row].table;
  while (row < end && args.rows[row].table == table) ++row;
  return row;
}

// Before both rows.
inline int64_t keys_in_common(const PagedArgs& args, const PagedRow& a, const PagedRow& b) {
  const int32_t* first = args.tables + a.table;
  const int32_t* end = first + std::min(a.position, b.position) / kBlockTokens;
  return (std::mismatch(first, end, args.tables + b.table).first - first) * kBlockTokens;
}

// Each has up to `most` queries, and shares whole spans. A sequence joins its neighbours if that
// saves more reads than it costs them.
inline std::vector<QueryBundle> bundle_queries(const PagedArgs& args, int64_t most, int64_t span) {
  const int64_t group = args.q.cols / args.k.cols;
  std::vector<QueryBundle> bundles;
  int64_t members = 0;  // Of the last bundle, if it is of whole runs.
  for (int64_t row = 0, end = 0; row < args.q.rows; row = end) {
    end = end_of_run(args, row, args.q.rows);
    const int64_t count = (end - row) * group;
    if (members > 0 && bundles.back().count + count <= most) {
      QueryBundle& last = bundles.back();
      int64_t shared =
          round_down(keys_in_common(args, args.rows[last.first / group], args.rows[row]), span);
      if (members > 1) shared = std::min(shared, last.shared_keys);
      if (shared * members > last.shared_keys * (members - 1)) {
        last = {last.first, last.count + count, shared};
        ++members;
        continue;
      }
    }
    members = count <= most ? 1 : 0;
    for (int64_t at = 0; at < count; at += most) {
      bundles.push_back({row * group + at, std::min(most, count - at)});
    }
  }
  return bundles;
}

}  // namespace headrace::cpu::HEADRACE_ISA
