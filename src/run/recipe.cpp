#include "run/recipe.h"

#include <fmt/ranges.h>

#include <array>
#include <set>

namespace headrace {

Json schedule_recipe(const RunOptions& options) {
  constexpr std::array kDecays = {"constant", "linear", "cosine"};
  return {{"lr", options.learning_rate},
          {"schedule", kDecays[static_cast<size_t>(options.decay)]},
          {"warmup", options.warmup_steps},
          {"weight-decay", options.hyperparameters.weight_decay},
          {"clip", options.hyperparameters.clip},
          {"seed", options.hyperparameters.seed},
          {"no-shuffle", !options.shuffle}};
}

std::string shown(const Json& object, const std::string& key) {
  constexpr size_t kShown = 60;
  if (!object.contains(key)) return "absent";
  const std::string text =
      object[key].is_string() ? object[key].get<std::string>() : object[key].dump(-1, ' ', true);
  return text.size() > kShown ? text.substr(0, kShown) + "..." : text;
}

void compare_keys(const Json& before, const Json& now, const std::string& prefix,
                  std::vector<std::string>& changes) {
  std::set<std::string> keys;
  for (const Json* object : {&before, &now}) {
    for (const auto& [key, value] : object->items()) keys.insert(key);
  }
  for (const std::string& key : keys) {
    if (before.value(key, Json()) == now.value(key, Json())) continue;
    changes.push_back(fmt::format("{}{} was {}, but is now {}.", prefix, key, shown(before, key),
                                  shown(now, key)));
  }
}

void add_option_changes(const Json& before, const Json& now, std::vector<std::string>& changes) {
  compare_keys(before.at("options"), now.at("options"), "--", changes);
  if (now.at("steps") != before.at("steps")) {
    changes.push_back(fmt::format("--steps or --epochs gave {} steps, but now gives {}.",
                                  shown(before, "steps"), shown(now, "steps")));
  }
}

void refuse_changes(std::vector<std::string> changes, const RunFolder& folder,
                    const Checkpoint* checkpoint) {
  constexpr size_t kShownChanges = 12;
  if (changes.empty()) return;
  if (changes.size() > kShownChanges) {
    changes[kShownChanges - 1] = fmt::format("And {} more.", changes.size() - kShownChanges + 1);
    changes.resize(kShownChanges);
  }
  if (checkpoint == nullptr) {
    refuse(
        "{}: a model is already there, and is never overwritten. It was trained otherwise:\n  {}\n"
        "  Choose another --out.",
        folder.model().string(), fmt::join(changes, "\n  "));
  }
  refuse(
      "{}: this run cannot go on from step {}, as it has changed:\n  {}\n"
      "  Undo that to resume, or choose another --out to start afresh.",
      folder.path().string(), checkpoint->step(), fmt::join(changes, "\n  "));
}

}  // namespace headrace
