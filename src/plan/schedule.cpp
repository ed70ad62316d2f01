#include "plan/schedule.h"

namespace headrace {
namespace {

using Kind = Task::Kind;

class Builder {
 public:
  explicit Builder(const Layout& layout) : layout_(layout) {}

  Schedule take() { return std::move(schedule_); }

  // The optimizer runs on the host, where its state lives.
  void add_parameter_tasks(Kind kind, ParameterId id) {
    const Layout::ParameterEntries& own = layout_.parameters[id];
    if (kind == Kind::kFinishGradient) {
      add({kind, id}, {{own.gradient, 0, Access::kWrite}});
    } else if (kind == Kind::kExport) {
      add({kind, id}, {{own.weights, 0, Access::kRead, Side::kHost}});
    } else {
      add_slice_tasks(kind, id);
    }
  }

  void add_slice_tasks(Kind kind, ParameterId id) {
    const Layout::ParameterEntries& own = layout_.parameters[id];
    const int32_t slices = layout_.entries[own.state].max_parts;
    for (int32_t slice = 0; slice < slices; ++slice) {
      std::vector<Use> uses;
      if (kind == Kind::kLoad) {
        uses = {{own.source, slice, Access::kConsume},
                {own.weights, 0, slice == 0 ? Access::kWrite : Access::kUpdate},
                {own.state, slice, Access::kWrite}};
      } else {
        uses = {{own.gradient, 0, slice + 1 == slices ? Access::kConsume : Access::kRead},
                {own.weights, 0, Access::kUpdate},
                {own.state, slice, Access::kUpdate}};
      }
      for (Use& use : uses) use.side = Side::kHost;
      add({kind, id, slice}, std::move(uses));
    }
  }

  void add_stage_tasks(Kind kind, const Model& model, int32_t stage, const Pass& pass) {
    const Layout::StageEntries& own = layout_.stages[stage];
    const bool needed_again = kind == Kind::kForward && pass.backward;
    for (int32_t part = 0; part < pass.micro_batches; ++part) {
      std::vector<Use> uses;
      for (const ParameterId id : model.stage(stage).parameters()) {
        uses.push_back({layout_.parameters[id].weights});
      }
      if (own.input) {
        uses.push_back({*own.input, part, needed_again ? Access::kRead : Access::kConsume});
      }
      for (const EntryId saved : own.saved) {
        if (pass.backward) {
          uses.push_back({saved, part, needed_again ? Access::kWrite : Access::kConsume});
        }
      }
      if (kind == Kind::kForward) {
        uses.push_back({layout_.stages[stage + 1].input.value_or(0), part, Access::kWrite});
      } else if (kind == Kind::kBackward) {
        uses.push_back({layout_.d_hidden, part, stage == 0 ? Access::kConsume : Access::kUpdate});
      } else if (pass.backward) {
        uses.push_back({layout_.d_hidden, part, Access::kWrite});
      }
      add({kind, stage, part}, std::move(uses));
    }
  }

 private:
  void add(Task task, std::vector<Use> uses) {
    schedule_.tasks.push_back(task);
    schedule_.uses.push_back(std::move(uses));
  }

  const Layout& layout_;
  Schedule schedule_;
};

}  // namespace

std::vector<std::vector<ParameterId>> first_uses(const Model& model) {
  std::vector<std::vector<ParameterId>> firsts(model.stage_count());
  std::vector<bool> seen(model.parameters.size());
  for (int32_t stage = 0; stage < model.stage_count(); ++stage) {
    for (const ParameterId id : model.stage(stage).parameters()) {
      if (!seen[id]) firsts[stage].push_back(id);
      seen[id] = true;
    }
  }
  return firsts;
}

Schedule pass_schedule(const Model& model, const Layout& layout, const Pass& pass) {
  const std::vector<std::vector<ParameterId>> firsts = first_uses(model);
  const int32_t head = model.stage_count() - 1;
  Builder builder(layout);
  const auto add_for_parameters = [&](Kind kind, int32_t stage) {
    for (const ParameterId id : firsts[stage]) builder.add_parameter_tasks(kind, id);
  };

  // The update runs one stage ahead, so that new weights can travel while a stage computes.
  if (pass.update) add_for_parameters(Kind::kUpdate, 0);
  for (int32_t stage = 0; stage < head; ++stage) {
    if (pass.update) add_for_parameters(Kind::kUpdate, stage + 1);
    builder.add_stage_tasks(Kind::kForward, model, stage, pass);
  }
  builder.add_stage_tasks(Kind::kHead, model, head, pass);
  for (int32_t stage = head; stage >= 0 && pass.backward; --stage) {
    if (stage != head) builder.add_stage_tasks(Kind::kBackward, model, stage, pass);
    add_for_parameters(Kind::kFinishGradient, stage);
  }
  return builder.take();
}

Schedule parameter_schedule(const Layout& layout, Kind kind) {
  Builder builder(layout);
  for (ParameterId id = 0; id < std::ssize(layout.parameters); ++id) {
    builder.add_parameter_tasks(kind, id);
  }
  return builder.take();
}

}  // namespace headrace
