#pragma once

#include <deque>

#include "infer/scheduler.h"
#include "kv/branches.h"

namespace headrace {

// What speaks for a drafted token, given those before it.
struct Evidence {
  float belief = 0;  // A model's, that the token will be drawn. It is 0 if none has looked.
  // Of the earlier places that end as the text before it does, and go on with it:
  int32_t match_length = 0;  // The longest.
  int32_t matches = 0;
  float share = 0;  // Of all such places, where longer matches weigh more.
};

struct DraftNode {
  TokenId token = 0;
  int32_t parent = -1;
  int32_t depth = 0;
  Evidence evidence;
  float chance = 1;          // That it is accepted if its parent is.
  float reach = 1;           // That it is accepted.
  bool is_expanded = false;  // A model has had its chance to guess what follows it.
  int32_t row = 0;           // If it is verified: how far its row is after the root's.
};

// The tokens that may follow a sequence's last known one, for one step. They form a tree, whose
// root is that token.
struct Draft {
  Draft(Sequence& of, int64_t most);

  // Or -1.
  int32_t child(int32_t parent, TokenId token) const;
  // It is added if it is not there.
  Evidence& evidence_for(int32_t parent, TokenId token);
  // Whether a row for it could give a token of the answer.
  bool can_go_on(const DraftNode& node) const;
  int64_t position_of(int32_t node) const { return root_position + nodes[node].depth; }
  // The nodes from the root to this one.
  std::vector<int32_t> path_to(int32_t node) const;

  Sequence& sequence;
  const int64_t root_position;
  const int64_t most_depth;
  std::vector<DraftNode> nodes;  // A parent comes before its children.

  std::optional<Branches> branches;  // In the target's cache, if any node is verified.
  std::vector<int32_t> verified;     // In the order of their rows.
  int32_t last_accepted = 0;
};

using Drafts = std::deque<Draft>;

// A node of one of them.
struct DraftPick {
  Draft* draft = nullptr;
  int32_t node = 0;

  DraftNode& operator*() const { return draft->nodes[node]; }
  DraftNode* operator->() const { return &draft->nodes[node]; }
};

// All that can go on and have at least this reach, roots too. The likeliest come first, and so a
// parent before its children.
std::vector<DraftPick> by_reach(Drafts& drafts, double least);

}  // namespace headrace
