#include "plan/plan.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "base/error.h"
#include "base/sizes.h"
#include "plan/slots.h"

namespace headrace {
namespace {

// From here on, packing the weights is under 2% of a product, and more rows only cost memory.
constexpr int64_t kMicroBatchTokens = 2048;
constexpr int64_t kHeadChunkRows = 512;
constexpr int64_t kMinHeadChunkRows = 32;
// Code that is paged in later, stacks, the pager's tables, the progress display, and the rounding
// of each region to huge pages.
constexpr int64_t kMarginBytes = 40 * kMiB;
// The process's size at start varies a little, and a budget that we name must work next time too.
constexpr int64_t kAdviceSlackBytes = 8 * kMiB;

// The choices other than homes.
struct Tiling {
  int64_t micro_batch_tokens = 0;
  int64_t head_chunk_rows = 0;
  int64_t depth = 0;  // Of the read-ahead.
};

// Best first. The last takes the least memory.
std::vector<Tiling> tilings_for(const Job& job) {
  const auto bounded = [&](int64_t tokens) {
    return std::clamp(tokens, job.longest_example, job.step_tokens);
  };
  std::vector<Tiling> tilings;
  for (int64_t shrink = 1; kHeadChunkRows / shrink >= kMinHeadChunkRows; shrink *= 2) {
    const int64_t tokens = bounded(job.micro_batch_tokens.value_or(kMicroBatchTokens / shrink));
    for (const int64_t depth : {6, 3, 2}) {
      tilings.push_back({tokens, std::min(tokens, kHeadChunkRows / shrink), depth});
    }
  }
  tilings.push_back(tilings.back());
  tilings.back().depth = 1;
  return tilings;
}

// Entries that get their home together.
struct Unit {
  std::vector<EntryId> entries;
  bool activations = false;
};

// Those that save the most traffic by staying in memory come first. Weights move three or four
// times a step, and the rest twice. Among parameters small ones come first, as each costs a
// request.
std::vector<Unit> units_by_value(const Model& model, const Layout& layout) {
  std::vector<ParameterId> by_size(model.parameters.size());
  std::iota(by_size.begin(), by_size.end(), 0);
  std::ranges::stable_sort(by_size, {},
                           [&](ParameterId id) { return model.parameters[id].size(); });
  std::vector<Unit> units{{{layout.d_hidden}, true}};
  const auto add_parameters = [&](EntryId Layout::ParameterEntries::* kind) {
    for (const ParameterId id : by_size) units.push_back({{layout.parameters[id].*kind}});
  };
  add_parameters(&Layout::ParameterEntries::weights);
  for (const Layout::StageEntries& stage : layout.stages | std::views::reverse) {
    if (stage.input) units.push_back({{*stage.input}, true});
  }
  add_parameters(&Layout::ParameterEntries::gradient);
  // The last stages' activations are wanted again soonest.
  for (const Layout::StageEntries& stage : layout.stages | std::views::reverse) {
    units.push_back({stage.saved, true});
  }
  add_parameters(&Layout::ParameterEntries::state);
  return units;
}

// The peak of what the trainer and the stages allocate through ATen.
int64_t workspace_bytes(const Model& model, const Plan& plan) {
  const StepShape& shape = plan.shape;
  const std::vector<std::vector<ParameterId>> firsts = first_uses(model);
  std::vector<bool> has_sink(model.parameters.size());
  int64_t sink_bytes = 0;
  int64_t peak = Layout::kSliceValues * 4 * 4;  // Converting a slice while loading.
  for (int32_t stage = model.stage_count() - 1; stage >= 0; --stage) {
    for (const ParameterId id : model.stage(stage).parameters()) {
      if (!has_sink[id]) sink_bytes += model.parameters[id].size() * 4;
      has_sink[id] = true;
    }
    const bool head = stage == std::ssize(model.blocks);
    int64_t bytes = model.stage(stage).workspace_bytes(
        head ? plan.head_chunk_rows : shape.micro_batch_tokens, shape.precision);
    // Evaluation and recomputation hold a block's inner activations as temporaries.
    for (const SavedTensor& saved :
         head ? std::vector<SavedTensor>() : model.blocks[stage]->saved()) {
      bytes += shape.micro_batch_tokens * saved.width * size_of(saved.dtype(shape.precision));
    }
    peak = std::max(peak, sink_bytes + bytes);
    for (const ParameterId id : firsts[stage]) sink_bytes -= model.parameters[id].size() * 4;
  }
  // Ids, positions, targets and the rope table, with the gaps that making them leaves.
  const int64_t context_bytes = 64 + 16 * std::ssize(model.rope.frequencies);
  return peak + shape.step_tokens * context_bytes + kMiB;
}

class Planner {
 public:
  Planner(const Model& model, const Job& job, const Machine& machine, const Tiling& tiling,
          bool spill)
      : model_(model),
        machine_(machine),
        tiling_(tiling),
        spill_(spill),
        shape_{job.precision, job.step_tokens, tiling.micro_batch_tokens},
        full_(make_layout(model, shape_, 0)),
        units_(units_by_value(model, full_)) {}

  // The plan that keeps the least in memory. For a tiny model that is the one with no slots.
  Plan smallest() const {
    return std::min(place(0, 0), place(0, units_.size()),
                    [](const Plan& a, const Plan& b) { return a.ram_bytes < b.ram_bytes; });
  }

  std::optional<Plan> fit(const Budgets& budgets) const {
    const std::optional<size_t> on_device =
        machine_.shared_memory ? 0 : most_units([&](size_t count) {
          return place(count, 0).store.device_bytes <= budgets.vram_bytes;
        });
    if (!on_device) return std::nullopt;
    const std::optional<size_t> in_ram = most_units([&](size_t count) {
      const Plan plan = place(*on_device, count);
      return plan.ram_bytes <= budgets.ram_bytes && plan.store.device_bytes <= budgets.vram_bytes;
    });
    return in_ram ? std::optional(place(*on_device, *in_ram)) : std::nullopt;
  }

 private:
  template <class Fits>
  std::optional<size_t> most_units(const Fits& fits) const {
    if (fits(units_.size())) return units_.size();
    if (!fits(0)) return std::nullopt;
    size_t low = 0;
    for (size_t high = units_.size(); high - low > 1;) {
      const size_t middle = std::midpoint(low, high);
      (fits(middle) ? low : high) = middle;
    }
    return low;
  }

  // Activations among the first `on_device` units live there. Of the rest, the first `in_ram` units
  // live in RAM, and what remains on disk.
  Plan place(size_t on_device, size_t in_ram) const {
    std::map<std::string_view, Home> homes;
    for (size_t i = 0; i < units_.size(); ++i) {
      const Home host_home = i < in_ram ? Home::kRam : Home::kDisk;
      for (const EntryId id : units_[i].entries) {
        homes[full_.entries[id].name] =
            units_[i].activations && i < on_device ? Home::kDevice : host_home;
      }
    }
    Plan plan{.shape = shape_, .head_chunk_rows = tiling_.head_chunk_rows};
    for (int32_t stage = 0; stage < model_.stage_count() && !spill_; ++stage) {
      const std::vector<EntryId>& saved = full_.stages[stage].saved;
      if (!saved.empty() && homes[full_.entries[saved[0]].name] == Home::kDisk) {
        plan.recomputed_stages = stage + 1;
      }
    }
    plan.layout = make_layout(model_, shape_, plan.recomputed_stages);
    for (Entry& entry : plan.layout.entries) {
      if (entry.home != Home::kSource) entry.home = homes[entry.name];
    }
    // Every other schedule's groups are parts of these.
    const std::array schedules = {
        parameter_schedule(plan.layout, Task::Kind::kLoad),
        pass_schedule(model_, plan.layout, {.backward = true, .update = true})};
    plan.slots = size_slots(plan.layout.entries, schedules, machine_.shared_memory, tiling_.depth);
    plan.store = footprint_of(plan.layout.entries, plan.slots);
    plan.workspace_bytes = workspace_bytes(model_, plan);
    plan.ram_bytes = machine_.baseline_bytes + kMarginBytes +
                     machine_.threads * cpu::kThreadScratchBytes + cpu::kSharedScratchBytes +
                     plan.store.ram_bytes + plan.workspace_bytes;
    return plan;
  }

  const Model& model_;
  Machine machine_;
  Tiling tiling_;
  bool spill_;
  StepShape shape_;
  Layout full_;  // With nothing recomputed.
  std::vector<Unit> units_;
};

}  // namespace

Plan make_plan(const Model& model, const Job& job, const Machine& machine, const Budgets& budgets) {
  std::vector<bool> spills;
  if (job.overflow != Overflow::kRecompute) spills.push_back(true);
  if (job.overflow != Overflow::kSpill) spills.push_back(false);
  const std::vector<Tiling> tilings = tilings_for(job);
  std::optional<int64_t> least_disk_bytes;
  for (const Tiling& tiling : tilings) {
    for (const bool spill : spills) {
      std::optional<Plan> plan = Planner(model, job, machine, tiling, spill).fit(budgets);
      if (!plan) continue;
      if (plan->store.disk_bytes <= budgets.disk_bytes) return std::move(*plan);
      least_disk_bytes = std::min(least_disk_bytes.value_or(INT64_MAX), plan->store.disk_bytes);
    }
  }

  const auto advice = [](int64_t bytes) { return ceil_div(bytes + kAdviceSlackBytes, kMiB); };
  if (least_disk_bytes) {
    refuse(
        "too little disk: this run needs {}MiB of scratch space, but {}\n  Free some, choose "
        "another folder with --disk, or raise --ram.",
        advice(*least_disk_bytes), budgets.disk_limit);
  }
  const Plan smallest = Planner(model, job, machine, tilings.back(), spills.back()).smallest();
  if (smallest.store.device_bytes > budgets.vram_bytes) {
    refuse(
        "{} of device memory is too little for this run\n  The smallest budget that works is "
        "--vram {}MiB.",
        format_size(budgets.vram_bytes), advice(smallest.store.device_bytes));
  }
  refuse("{} of RAM is too little for this run\n  The smallest budget that works is --ram {}MiB.",
         format_size(budgets.ram_bytes), advice(smallest.ram_bytes));
}

}  // namespace headrace
