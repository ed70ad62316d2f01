#pragma once

#include "infer/speculate/acceptance.h"

namespace headrace {

// What drafts are worth in one step. A second is worth the tokens that the engine has lately made
// in one, so a token is verified if its reach is more than the time of its row is worth.
struct Prices {
  const Acceptance& acceptance;
  double tokens_per_second = 0;
  std::vector<double> of_rows;  // In tokens: for no drafted row, for one, and so on to the most.
  double least_reach = 0;       // No row is ever worth less.
  double usual_threshold = 0;   // That the latest steps ended with.

  struct Choice {
    std::vector<DraftPick> picks;  // The likeliest first.
    double threshold = 0;          // The reach that one more would need.
  };

  // The nodes that are worth verifying.
  Choice choose(Drafts& drafts) const;
};

// Guesses at tokens. Whatever it guesses, answers stay the same.
class Drafter {
 public:
  virtual ~Drafter() = default;

  // Adds nodes and evidence to the drafts, for as long as that pays, and leaves them rated.
  virtual void propose(Drafts& drafts, const Prices& prices) = 0;
};

}  // namespace headrace
