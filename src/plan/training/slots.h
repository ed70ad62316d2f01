#pragma once

#include "plan/training/schedule.h"

namespace headrace {

// How far the pager can run ahead. With depths of 1 it has just the slots that single actions need.
struct Depths {
  int64_t actions = 1;  // Times what a call needs.
  int64_t slices = 1;   // Of optimizer state.
};

// Sizes the slots of a layout for any choice of homes.
class SlotSizer {
 public:
  struct Demand {
    std::vector<Use> uses;
    bool repeats = true;  // Reading ahead means holding several like it.
    ParameterId updated = kNoParameter;
  };

  // `purposes` is by entry.
  SlotSizer(std::vector<Demand> demands, std::vector<Purpose> purposes, bool shared_memory);
  // Nothing in `layout` is recomputed yet.
  SlotSizer(const Layout& layout, bool shared_memory);

  // For that layout with other homes and sides of the update. A class never has more slots than
  // parts.
  Slots size(const Layout& layout, const Depths& depths);
  // Where no optimizer runs.
  Slots size(const std::vector<Entry>& entries, int64_t depth) const;

 private:
  std::vector<SlotClass> size_side(const std::vector<Entry>& entries, const Depths& depths,
                                   Side side) const;

  std::vector<Demand> demands_;
  std::vector<Purpose> purposes_;
  bool shared_memory_;
};

}  // namespace headrace
