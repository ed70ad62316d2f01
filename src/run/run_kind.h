#pragma once

#include "base/error.h"
#include "io/json.h"

namespace headrace {

// Runs of both kinds have folders of one layout. A graph's recipe says that it is one.
enum class RunKind : uint8_t { kLanguage, kGraph };

// Throws InputError if `folder`, which holds this recipe, is of another kind.
inline void expect_run_kind(const Json& recipe, RunKind kind, const std::filesystem::path& folder) {
  const bool is_graph = recipe.contains("graph");
  if (is_graph == (kind == RunKind::kGraph)) return;
  refuse("{}: this is of `headrace {}train`, and not of a {}", folder.string(),
         is_graph ? "graph " : "", is_graph ? "language model" : "graph");
}

}  // namespace headrace
