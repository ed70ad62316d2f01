#include "tasks/graph/data/names.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "base/checksum.h"
#include "base/error.h"

namespace headrace::graph {
namespace {

template <class Number>
std::optional<Number> parse_whole_text(std::string_view text) {
  Number number{};
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && stop == text.data() + text.size() ? std::optional(number)
                                                                   : std::nullopt;
}

// Whether a spreadsheet would compute it, were it not for the apostrophes that it may start with.
bool looks_like_formula(std::string_view text) {
  // Spreadsheets in East Asia also take the full-width signs.
  constexpr std::array<std::string_view, 8> kSigns = {"=",      "+",      "-",      "@",
                                                      "\uff1d", "\uff0b", "\uff0d", "\uff20"};
  text.remove_prefix(std::min(text.find_first_not_of('\''), text.size()));
  const auto opens = [text](std::string_view sign) {
    return text.size() > sign.size() && text.starts_with(sign);
  };
  return std::ranges::any_of(kSigns, opens) &&
         !std::isfinite(parse_whole_text<double>(text).value_or(HUGE_VAL));
}

}  // namespace

std::optional<int64_t> to_integer(std::string_view name) { return parse_whole_text<int64_t>(name); }

std::string to_name(std::string_view cell) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  constexpr std::string_view kBlanks = " \t\r\n\x1a";
  if (cell.starts_with(kByteOrderMark)) cell.remove_prefix(kByteOrderMark.size());
  cell.remove_prefix(std::min(cell.find_first_not_of(kBlanks), cell.size()));
  cell = cell.substr(0, cell.find_last_not_of(kBlanks) + 1);
  if (cell.starts_with('\'') && looks_like_formula(cell)) cell.remove_prefix(1);
  if (std::ssize(cell) > kMostNameBytes) {
    refuse("a name of {} bytes is over the limit of {}", cell.size(), kMostNameBytes);
  }
  // "1e5" may well be a hash.
  if (cell.find_first_of(".+") != std::string_view::npos) {
    const double number = parse_whole_text<double>(cell).value_or(0.5);
    if (std::abs(number) < 0x1p53 && number == std::floor(number)) {
      return std::to_string(static_cast<int64_t>(number));
    }
  }
  return std::string(cell);
}

std::string to_cell(std::string_view name) {
  std::string text = (looks_like_formula(name) ? "'" : "") + std::string(name);
  // Some spreadsheets split at semicolons and tabs too.
  if (text.find_first_of(",;\t\"\r\n") == std::string::npos) return text;
  std::string quoted = "\"";
  for (const char letter : text) quoted.append(letter == '"' ? 2 : 1, letter);
  return quoted + '"';
}

std::string_view Names::operator[](int32_t number) const {
  return std::string_view(text_).substr(starts_[number], starts_[number + 1] - starts_[number]);
}

int32_t& Names::place_of(std::string_view name) {
  return index_.find(checksum(name), [&](int32_t number) { return (*this)[number] == name; });
}

int32_t Names::add(std::string_view name) {
  if (size() == index_.most_slots()) {
    index_ = SlotIndex(std::min<int64_t>(2 * size() + 16, INT32_MAX));
    for (int32_t number = 0; number < size(); ++number) {
      index_.insert(checksum((*this)[number]), number);
    }
  }
  int32_t& number = place_of(name);
  if (number == kAbsent) {
    number = static_cast<int32_t>(size());
    starts_.push_back(std::ssize(text_.append(name)));
  }
  return number;
}

std::vector<int32_t> Names::sort() {
  std::vector<std::pair<int64_t, int32_t>> order(size());
  for (int32_t number = 0; number < size(); ++number) {
    order[number] = {to_integer((*this)[number]).value_or(INT64_MAX), number};
  }
  std::ranges::sort(order, [this](const auto& a, const auto& b) {
    return a.first != b.first ? a.first < b.first : (*this)[a.second] < (*this)[b.second];
  });
  Names sorted;
  index_ = SlotIndex();
  sorted.index_ = SlotIndex(size());
  sorted.text_.reserve(text_.size());
  sorted.starts_.reserve(starts_.size());
  std::vector<int32_t> numbers(size());
  for (const auto& [value, number] : order) numbers[number] = sorted.add((*this)[number]);
  *this = std::move(sorted);
  return numbers;
}

}  // namespace headrace::graph
