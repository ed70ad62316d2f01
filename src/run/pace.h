#pragma once

#include <span>

#include "run/watch.h"

namespace headrace {

// Finds a rank that holds the others up. All end a step together, so it is the one that waits
// least. Its time is counted for each token, as the ranks' shares of a step differ.
class Pace {
 public:
  struct Share {
    std::string name;
    double busy_seconds = 0;
    int64_t tokens = 0;
  };

  // `shares` is by rank. A rank is named once it has been slow in half of the last eight steps, and
  // then ever more rarely.
  std::vector<Alarm> check(std::span<const Share> shares);

 private:
  struct History {
    uint8_t recent = 0;   // A bit for each step.
    uint64_t alarms = 0;  // That were due.
  };

  std::vector<History> histories_;
};

}  // namespace headrace
