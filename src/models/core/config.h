#pragma once

#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

namespace headrace {

// Typed access to a file such as config.json, or to an object in it. A null value counts as absent.
// Every fault throws InputError with the file, the key and the value.
class Config {
 public:
  static constexpr int64_t kMaxCount = int64_t{1} << 24;

  static Config read(const std::filesystem::path& path);
  static Config parse(const std::string& text, const std::string& source);

  // A copy that also has those keys of a JSON object that it lacks. A null stays null.
  Config with_defaults(const std::string& text) const;
  // A copy in which `key` has the value of `other` in `from`, or in itself, if that has one.
  Config with_alias(const std::string& key, const std::string& other,
                    const Config* from = nullptr) const;

  bool has(const std::string& key) const;
  // For keys where Transformers takes null and absence differently.
  bool is_null(const std::string& key) const;

  // Without a fallback, the key is required.
  int64_t integer(const std::string& key, std::optional<int64_t> fallback, int64_t low,
                  int64_t high) const;
  int64_t count(const std::string& key, std::optional<int64_t> fallback = std::nullopt,
                int64_t high = kMaxCount) const;
  // Never negative, and above zero unless the fallback is zero.
  double number(const std::string& key, std::optional<double> fallback = std::nullopt) const;
  bool flag(const std::string& key, bool fallback) const;
  // A count of bytes, or text such as "24GiB".
  int64_t size(const std::string& key, std::optional<int64_t> fallback = std::nullopt) const;
  std::string text(const std::string& key, const std::string& fallback) const;
  // One of `allowed`, of which the first is the fallback.
  std::string choice(const std::string& key, const std::vector<std::string>& allowed) const;
  std::vector<std::string> strings(const std::string& key) const;
  // The same, of a list that may also hold lists of them.
  std::vector<std::string> nested_strings(const std::string& key) const;
  std::vector<int64_t> integers(const std::string& key) const;
  // Empty if absent.
  Config object(const std::string& key) const;
  std::vector<std::string> keys() const;

  // For a setting that changes the arithmetic, and of which only one value is implemented.
  void require(const std::string& key, bool supported) const;
  [[noreturn]] void reject(const std::string& key, const std::string& reason) const;

 private:
  Config(const nlohmann::json& json, std::string source, std::string prefix);
  // The value, after `is_valid` has passed it, or the fallback if it is absent.
  template <class T, class Valid>
  T value_of(const std::string& key, const std::optional<T>& fallback, const std::string& expected,
             const Valid& is_valid) const;

  std::shared_ptr<const nlohmann::json> json_;
  std::string source_;
  std::string prefix_;
};

}  // namespace headrace
