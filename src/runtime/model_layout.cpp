#include "runtime/model_layout.h"

#include "base/sizes.h"

namespace headrace {

EntryId ModelLayout::add_entry(Purpose purpose, Entry entry) {
  entries.push_back(std::move(entry));
  purposes.push_back(purpose);
  return static_cast<EntryId>(entries.size() - 1);
}

ParameterEntries ModelLayout::add_weights(const Parameter& parameter, int64_t slice_values) {
  const int64_t slice_bytes = parameter.slice_bytes(slice_values);
  const int64_t bytes = parameter.bytes(precision);
  const EntryId source =
      add_entry(Purpose::kFile,
                {parameter.label() + " source", parameter.initialise ? Home::kNone : Home::kFile,
                 parameter.stored_bytes(), slice_bytes,
                 static_cast<int32_t>(ceil_div(parameter.stored_bytes(), slice_bytes)),
                 parameter.file_pieces()});
  const Entry weights{parameter.label(), Home::kRam, bytes, bytes, 1, parameter.file_pieces()};
  return {source, add_entry(Purpose::kWeights, weights), parameter.size()};
}

ParameterEntries ModelLayout::add_absent(const char* name) {
  const EntryId id = add_entry(Purpose::kFile, {name, Home::kNone, 1, 1});
  return {.source = id, .weights = id, .copies = 0, .record = id, .state = id, .gradient = id};
}

void ModelLayout::add_calls(const Model& model, int32_t stage, const Split& split) {
  const size_t first = calls.size();
  for (Call& own : model.stage(stage).calls(split)) {
    own.parameters = model.with_adapters(std::move(own.parameters));
    StageCall& call = calls.emplace_back(StageCall{std::move(own), stage, calls.size() == first});
    for (const ParameterId id : call.parameters) {
      if (!parameters[id].travels) call.uses.push_back({parameters[id].weights});
    }
  }
}

std::vector<Use> ModelLayout::load_uses(ParameterId id, int32_t slice) const {
  const ParameterEntries& own = parameters[id];
  std::vector<Use> uses;
  uses.reserve(3);
  if (entries[own.source].home == Home::kFile) {
    uses.push_back({own.source, slice, Access::kConsume});
  }
  if (!is_in_place(id)) {
    uses.push_back({own.weights, 0, slice == 0 ? Access::kWrite : Access::kUpdate});
  }
  if (!own.starts_blank) uses.push_back({own.state, slice, Access::kWrite});
  for (Use& use : uses) use.side = Side::kHost;
  return uses;
}

}  // namespace headrace
