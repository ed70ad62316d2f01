#include "models/core/config.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "base/sizes.h"
#include "io/json.h"

namespace headrace {

Config::Config(const Json& json, std::string source, std::string prefix)
    : json_(std::make_shared<const Json>(json)),
      source_(std::move(source)),
      prefix_(std::move(prefix)) {}

Config Config::read(const std::filesystem::path& path) {
  return {read_json_object(path), path, ""};
}

Config Config::parse(const std::string& text, const std::string& source) {
  return {parse_json_object(text, source), source, ""};
}

Config Config::with_defaults(const std::string& text) const {
  Json json = Json::parse(text);
  json.update(*json_);
  return {json, source_, prefix_};
}

Config Config::with_alias(const std::string& key, const std::string& other,
                          const Config* from) const {
  if (from == nullptr) from = this;
  Json json = *json_;
  if (from->has(other)) json[key] = from->json_->at(other);
  return {json, source_, prefix_};
}

bool Config::has(const std::string& key) const { return json_->contains(key) && !is_null(key); }

bool Config::is_null(const std::string& key) const {
  return json_->contains(key) && json_->at(key).is_null();
}

void Config::reject(const std::string& key, const std::string& reason) const {
  constexpr size_t kShown = 60;
  std::string value = has(key) ? json_->at(key).dump(-1, ' ', true) : "missing";
  if (value.size() > kShown) value = value.substr(0, kShown) + "...";
  refuse("{}: \"{}{}\" is {}\n  {}", source_, prefix_, key, value, reason);
}

template <class T, class Valid>
T Config::value_of(const std::string& key, const std::optional<T>& fallback,
                   const std::string& expected, const Valid& is_valid) const {
  if (!has(key) && fallback) return *fallback;
  if (!has(key) || !is_valid(json_->at(key))) reject(key, expected);
  return json_->at(key).get<T>();
}

int64_t Config::integer(const std::string& key, std::optional<int64_t> fallback, int64_t low,
                        int64_t high) const {
  const std::string expected = fmt::format("Expected a whole number from {} to {}.", low, high);
  return value_of(key, fallback, expected, [&](const Json& json) {
    return json.is_number_integer() && json.get<double>() >= static_cast<double>(low) &&
           json.get<double>() <= static_cast<double>(high);
  });
}

int64_t Config::count(const std::string& key, std::optional<int64_t> fallback, int64_t high) const {
  return integer(key, fallback, 1, high);
}

double Config::number(const std::string& key, std::optional<double> fallback) const {
  return value_of(key, fallback, "Expected a positive number.", [&](const Json& json) {
    return json.is_number() && (json > 0 || (json == 0 && fallback == 0.0));
  });
}

bool Config::flag(const std::string& key, bool fallback) const {
  return value_of<bool>(key, fallback, "Expected true or false.", std::mem_fn(&Json::is_boolean));
}

int64_t Config::size(const std::string& key, std::optional<int64_t> fallback) const {
  if (!has(key) && fallback) return *fallback;
  const Json value = json_->value(key, Json());
  try {
    if (value.is_string()) return parse_size(value.get<std::string>());
    if (value.is_number()) return parse_size(fmt::format("{:f}", value.get<double>()));
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch)
  }
  reject(key, "Expected a number of bytes, or a size such as \"24GiB\".");
}

std::string Config::text(const std::string& key, const std::string& fallback) const {
  return value_of<std::string>(key, fallback, "Expected text.", std::mem_fn(&Json::is_string));
}

std::string Config::choice(const std::string& key, const std::vector<std::string>& allowed) const {
  const std::string expected = fmt::format("Supported: {}.", fmt::join(allowed, ", "));
  return value_of<std::string>(key, allowed.front(), expected, [&](const Json& json) {
    return json.is_string() && std::ranges::count(allowed, json.get<std::string>()) > 0;
  });
}

std::vector<std::string> Config::strings(const std::string& key) const {
  using List = std::vector<std::string>;
  return value_of<List>(key, List(), "Expected a list of strings.", [](const Json& json) {
    return json.is_array() && std::ranges::all_of(json, std::mem_fn(&Json::is_string));
  });
}

std::vector<std::string> Config::nested_strings(const std::string& key) const {
  if (!has(key)) return {};
  std::vector<std::string> all;
  if (!json_->at(key).is_array()) reject(key, "Expected lists of strings.");
  for (const Json& list : json_->at(key)) {
    for (const Json& item : list) {
      if (!item.is_string()) reject(key, "Expected lists of strings.");
      all.push_back(item.get<std::string>());
    }
  }
  return all;
}

std::vector<int64_t> Config::integers(const std::string& key) const {
  using List = std::vector<int64_t>;
  return value_of<List>(key, List(), "Expected a list of whole numbers.", [](const Json& json) {
    return json.is_array() && std::ranges::all_of(json, std::mem_fn(&Json::is_number_integer));
  });
}

Config Config::object(const std::string& key) const {
  if (has(key) && !json_->at(key).is_object()) reject(key, "Expected an object.");
  return {has(key) ? json_->at(key) : Json::object(), source_, prefix_ + key + "."};
}

std::vector<std::string> Config::keys() const {
  std::vector<std::string> names;
  for (const auto& [name, value] : json_->items()) {
    if (!value.is_null()) names.push_back(name);
  }
  return names;
}

void Config::require(const std::string& key, bool supported) const {
  if (flag(key, supported) != supported) {
    reject(key, fmt::format("Only {} is supported.", supported));
  }
}

}  // namespace headrace
