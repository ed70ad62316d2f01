#include "train/objectives/objective.h"

#include "base/error.h"

namespace headrace {

Loss& Loss::operator+=(const Loss& other) {
  sum += other.sum;
  count += other.count;
  labels += other.labels;
  for (const auto& [name, value] : other.others) others[name] += value;
  return *this;
}

std::unique_ptr<const Objective> make_objective(const ObjectiveOptions& options) {
  if (options.name == "sft") return make_sft(options);
  if (options.name == "dpo") return make_dpo(options);
  if (options.name == "kto") return make_kto(options);
  refuse("there is no objective named {}", options.name);
}

}  // namespace headrace
