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

template <class Valid>
const Json* Config::find(const std::string& key, bool optional, const std::string& expected,
                         const Valid& is_valid) const {
  if (!has(key) && optional) return nullptr;
  if (!has(key) || !is_valid(json_->at(key))) reject(key, expected);
  return &json_->at(key);
}

int64_t Config::integer(const std::string& key, std::optional<int64_t> fallback, int64_t low,
                        int64_t high) const {
  const Json* value =
      find(key, fallback.has_value(),
           fmt::format("Expected a whole number from {} to {}.", low, high), [&](const Json& json) {
             return json.is_number_integer() && json.get<double>() >= static_cast<double>(low) &&
                    json.get<double>() <= static_cast<double>(high);
           });
  return value != nullptr ? value->get<int64_t>() : fallback.value_or(0);
}

int64_t Config::count(const std::string& key, std::optional<int64_t> fallback, int64_t high) const {
  return integer(key, fallback, 1, high);
}

double Config::number(const std::string& key, std::optional<double> fallback) const {
  const Json* value =
      find(key, fallback.has_value(), "Expected a positive number.", [&](const Json& json) {
        return json.is_number() && (json > 0 || (json == 0 && fallback == 0.0));
      });
  return value != nullptr ? value->get<double>() : fallback.value_or(0);
}

bool Config::flag(const std::string& key, bool fallback) const {
  const Json* value = find(key, true, "Expected true or false.", std::mem_fn(&Json::is_boolean));
  return value != nullptr ? value->get<bool>() : fallback;
}

int64_t Config::size(const std::string& key, std::optional<int64_t> fallback) const {
  const std::string expected = "Expected a number of bytes, or a size such as \"24GiB\".";
  const Json* value = find(key, fallback.has_value(), expected,
                           [](const Json& json) { return json.is_string() || json.is_number(); });
  if (value == nullptr) return fallback.value_or(0);
  try {
    return parse_size(value->is_string() ? value->get<std::string>()
                                         : fmt::format("{:f}", value->get<double>()));
  } catch (const InputError&) {
    reject(key, expected);
  }
}

std::string Config::text(const std::string& key, const std::string& fallback) const {
  const Json* value =
      find(key, true, "Expected text.", [](const Json& json) { return json.is_string(); });
  return value != nullptr ? value->get<std::string>() : fallback;
}

std::string Config::choice(const std::string& key, const std::vector<std::string>& allowed) const {
  const Json* value = find(
      key, true, fmt::format("Supported: {}.", fmt::join(allowed, ", ")), [&](const Json& json) {
        return json.is_string() && std::ranges::count(allowed, json.get<std::string>()) > 0;
      });
  return value != nullptr ? value->get<std::string>() : allowed.front();
}

std::vector<std::string> Config::strings(const std::string& key) const {
  const Json* value = find(key, true, "Expected a list of strings.", [](const Json& json) {
    return json.is_array() && std::ranges::all_of(json, std::mem_fn(&Json::is_string));
  });
  return value != nullptr ? value->get<std::vector<std::string>>() : std::vector<std::string>();
}

std::vector<std::string> Config::nested_strings(const std::string& key) const {
  std::vector<std::string> all;
  find(key, true, "Expected lists of strings.", [&](const Json& json) {
    for (const Json& list : json) {
      for (const Json& item : list) {
        if (!item.is_string()) return false;
        all.push_back(item.get<std::string>());
      }
    }
    return json.is_array();
  });
  return all;
}

std::vector<int64_t> Config::integers(const std::string& key) const {
  const Json* value = find(key, true, "Expected a list of whole numbers.", [](const Json& json) {
    return json.is_array() && std::ranges::all_of(json, std::mem_fn(&Json::is_number_integer));
  });
  return value != nullptr ? value->get<std::vector<int64_t>>() : std::vector<int64_t>();
}

Config Config::object(const std::string& key) const {
  const Json* value = find(key, true, "Expected an object.", std::mem_fn(&Json::is_object));
  return {value != nullptr ? *value : Json::object(), source_, prefix_ + key + "."};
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
