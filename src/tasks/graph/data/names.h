#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/slot_index.h"

namespace headrace::graph {

inline constexpr int64_t kMostNameBytes = 4096;

// A cell as a name: without the spaces around it, and with a whole number that was saved as a
// float, such as 12.0 or 1.2e+01, as its digits. Throws InputError if it is too long.
std::string to_name(std::string_view cell);
// For a CSV file. A name that a spreadsheet would take for a formula gets an apostrophe before it,
// which `to_name` takes off again.
std::string to_cell(std::string_view name);

std::optional<int64_t> to_integer(std::string_view name);

// Distinct names, numbered as they come.
class Names {
 public:
  static constexpr int32_t kAbsent = SlotIndex::kAbsent;

  int64_t size() const { return std::ssize(starts_) - 1; }
  int64_t bytes() const { return std::ssize(text_) + 8 * (size() + index_.most_slots()); }
  std::string_view operator[](int32_t number) const;

  int32_t find(std::string_view name) { return place_of(name); }
  // Its number, whether it is new or not.
  int32_t add(std::string_view name);

  // Puts them in order, with integers first and by their value. Returns each one's new number.
  std::vector<int32_t> sort();

 private:
  int32_t& place_of(std::string_view name);

  std::string text_;
  std::vector<int64_t> starts_{0};
  SlotIndex index_;
};

}  // namespace headrace::graph
