#pragma once

#include "plan/hardware/hardware.h"
#include "plan/training/schedule.h"

namespace headrace {

// What one rank receives from the others.
struct Traffic {
  int64_t bytes = 0;
  int64_t collectives = 0;

  double seconds(const Hardware::Network& network) const {
    return static_cast<double>(bytes) / network.bytes_per_second +
           static_cast<double>(collectives) * network.latency_seconds;
  }
};

// For an action whose subject is a call, and which has so many tokens.
Traffic traffic_of(const Model& model, const Layout& layout, const Action& action, int64_t tokens);

}  // namespace headrace
