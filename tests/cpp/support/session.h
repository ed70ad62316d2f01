#pragma once

#include <ATen/ops/cat.h>

#include "base/sizes.h"
#include "support/tiny_model.h"
#include "train/records.h"

namespace headrace {

inline constexpr std::array kFormats = {
    StateFormat{DType::kBF16, Moments::kF32}, StateFormat{DType::kF32, Moments::kF32},
    StateFormat{DType::kBF16, Moments::kBF16}, StateFormat{DType::kBF16, Moments::kByte}};

using Outcome = std::pair<std::vector<double>, std::string>;

// A trainer with all that it needs.
struct Session {
  Session(const Model& model, Plan chosen, std::unique_ptr<Device> on = make_cpu_device(),
          const Origin& origin = {}, const char* objective = "sft")
      : plan(std::move(chosen)),
        device(std::move(on)),
        trainer(model, plan,
                {*device, ram, vram, folder.path(),
                 [this](double done) {
                   if (on_action) on_action(done);
                   return --actions_to_stop == 0;
                 }},
                {.weight_decay = 0.1, .clip = 1}, {objective}, origin,
                [this](int64_t number) { return load_media(number); }) {}

  // Three steps, with an evaluation after the second.
  std::vector<double> advance(uint64_t stage) {
    if (stage == 2) return {trainer.evaluate(random_batch(stage)).sum};
    return step(random_batch(stage));
  }

  std::vector<double> step(const Batch& batch) {
    const StepResult result = trainer.step(batch, 1e-2);
    return {result.loss.sum, result.gradient_norm};
  }

  // The losses and norms from a stage on, and then the export. What is stopped is done again.
  Outcome outcome(uint64_t stage = 0) {
    std::vector<double> figures;
    while (stage < 4) {
      try {
        std::ranges::copy(advance(stage), std::back_inserter(figures));
        ++stage;
      } catch (const Stopped&) {
        ++stops;
      }
    }
    actions_to_stop = 0;
    EXPECT_EQ(trainer.export_weights(folder.path()), nullptr);
    const bool whole = trainer.runtime().model().adapters.empty();
    return {figures, contents_of(folder.path() /
                                 (whole ? "model.safetensors" : "adapter_model.safetensors"))};
  }

  // Of the save that has begun in its folder.
  Checkpoint finish_checkpoint(const Model& model) {
    Json manifest =
        describe_records(folder.path(), model, plan.layout.shape.format, trainer.finish_save(), {});
    manifest["step"] = 1;
    write_manifest(folder.path(), manifest);
    return Checkpoint(folder.path());
  }

  // The last step's, before clipping. It is gone once its update is applied.
  Tensor gradient_of(ParameterId id) {
    const std::vector<Use> uses = {
        {plan.layout.parameters.at(id).gradient, 0, Access::kRead, Side::kHost}};
    Pager& pager = trainer.runtime().pager();
    pager.schedule({&uses, 1});
    return view_bytes(pager.next()[0], {-1}, plan.layout.shape.format.precision).clone();
  }

  // Those of all trained parameters, end to end.
  Tensor gradients() {
    std::vector<Tensor> all;
    all.reserve(plan.layout.trained_ids.size());
    for (const ParameterId id : plan.layout.trained_ids) all.push_back(gradient_of(id));
    return at::cat(all);
  }

  TempFolder folder;
  Plan plan;
  std::unique_ptr<Device> device;
  Budget ram{"RAM", 64 * kGiB};
  Budget vram{"VRAM", plan.vram_bytes > 0 ? plan.vram_bytes : 4 * kGiB, device->reserved_bytes()};
  std::function<void(double)> on_action;
  MediaLoader load_media;
  int64_t actions_to_stop = 0;
  int stops = 0;
  Trainer trainer;
};

inline double relative_error(const Tensor& actual, const Tensor& expected) {
  return actual.sub(expected).abs().max().item<double>() / expected.abs().max().item<double>();
}

inline Plan resident_plan(const Model& model, const StepShape& shape) {
  Plan plan{make_layout(model, shape, true)};
  plan.slots = SlotSizer(plan.layout, true).size(plan.layout, {});
  return plan;
}

inline void recompute(Layout& layout, size_t stage) {
  if (layout.stages[stage].is_rebuilt) return;
  for (const EntryId id : layout.stages[stage].saved) layout.entries[id].home = Home::kNone;
}

// Any entry anywhere, any update on either side, any stage recomputed, either head, and few slots.
inline Plan scatter(const Model& model, StepShape shape, bool with_device, Dice& dice) {
  shape.whole_head = dice.flip() && shape.whole_head;
  shape.halves_inputs = dice.flip();
  Plan plan = resident_plan(model, shape);
  SlotSizer sizer(plan.layout, !with_device);
  for (Entry& entry : plan.layout.entries) {
    if (entry.home == Home::kRam) {
      entry.home = static_cast<Home>(dice.between(with_device ? 0 : 1, 2));
    }
  }
  for (ParameterId id = 0; id < std::ssize(model.own()); ++id) {
    if (model.parameters[id].is_frozen &&
        model.parameters[id].can_stay_in_file(shape.format.precision) && dice.flip()) {
      plan.layout.entries[plan.layout.parameters[id].weights].home = Home::kFile;
    }
  }
  for (ParameterEntries& own : plan.layout.parameters) {
    own.update_side = dice.flip() ? Side::kDevice : Side::kHost;
  }
  for (size_t stage = 0; stage < plan.layout.stages.size(); ++stage) {
    if (dice.flip()) recompute(plan.layout, stage);
  }
  plan.slots = sizer.size(plan.layout, {dice.between(1, 3), dice.between(1, 4)});
  return plan;
}

}  // namespace headrace
