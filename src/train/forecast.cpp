#include "train/forecast.h"

#include <malloc.h>

#include <cmath>

#include "plan/hardware/profile.h"
#include "run/checkpointer.h"
#include "runtime/encoder_pass.h"
#include "train/disk_needs.h"
#include "train/recipe.h"

namespace headrace {
namespace {

// The default batch leaves an epoch at least this many updates.
constexpr int64_t kLeastStepsInAnEpoch = 32;
constexpr int64_t kLeastClips = 8;  // In a default batch of Whisper's.
// A run that takes this share of a drive's endurance gets a warning. Without data, a day of it.
constexpr double kHeavyWear = 0.02;

class Forecaster {
 public:
  explicit Forecaster(const PlanRequest& request)
      : request_(request), options_(request.options), model_(request.model) {}

  Forecast run() {
    check_ranks(model_, options_.ranks);
    std::optional<HardwareFile> file;
    if (request_.hardware_file) file.emplace(*request_.hardware_file);
    hardware() = describe_machine(request_.device, request_.scratch_folder);
    if (file) file->apply_to(hardware());
    const DiskNeeds disk(
        request_, file && file->has("disk") ? std::optional(hardware().disk.bytes) : std::nullopt);
    set_job();
    budgets() = choose_budgets(options_, hardware(), disk.bytes_in_ram(), remarks_,
                               options_.ranks.on_this_host);
    budgets().disk_bytes = disk.scratch_budget();
    const Plan smallest = smallest_plan(model_, job(), hardware(), budgets());
    check_smallest(smallest);
    if (!file || !file->is_complete()) probe(smallest);
    if (file) file->apply_to(hardware());
    choose_plan(disk);
    if (!options_.batch_tokens && !request_.batch_tokens) choose_batch(disk);
    if (!group().is_alone()) agree_with_ranks(disk);
    if (has_samples()) make_room_for_samples(disk);
    if (job().ranks.count > 1 && !hardware().network) {
      remarks_.notes.push_back(fmt::format("the ranks are assumed to exchange {:.3g} GB/s",
                                           hardware().assumed_network().bytes_per_second / 1e9));
    }
    note_micro_batches();
    Json json = to_json(scenario_.plan, model_);
    add_totals(json, disk);
    const Advice advice = best_change(scenario_);
    json.update({{"batch_tokens", job().batch_tokens},
                 {"example_tokens", job().data.example_tokens()},
                 {"advice", {{"change", advice.change}, {"speed_up", advice.speed_up}}}});
    json.update(to_json(budgets(), hardware(), remarks_));
    malloc_trim(0);
    return {std::move(scenario_), std::move(json), sampling_};
  }

 private:
  const Group& group() const { return options_.team.all; }
  Job& job() { return scenario_.job; }
  Hardware& hardware() { return scenario_.hardware; }
  Budgets& budgets() { return scenario_.budgets; }

  void set_job() {
    job() = {options_.format,
             options_.batch_tokens.value_or(request_.batch_tokens.value_or(least_batch_tokens())),
             request_.data != nullptr ? request_.data->shape() : request_.assumed_data,
             request_.held_out,
             options_.micro_batch_tokens,
             options_.overflow,
             true,  // Even with --save-every 0, a run whose export fails saves.
             options_.needs().references,
             options_.ranks};
    job().decoding_bytes = options_.decoding_bytes;
  }

  // An example with cross-attention counts its encoder's rows too.
  int64_t least_batch_tokens() const {
    const Encoder* attended = model_.attended_encoder();
    const int64_t rows = attended != nullptr ? attended->geometry.max_rows : 0;
    return std::max(kLeastBatchTokens,
                    static_cast<int64_t>(std::bit_ceil<uint64_t>(kLeastClips * rows)));
  }

  // What frozen encoders take, once.
  double encoding_seconds(double share_of_data) {
    const Layout& layout = scenario_.plan.layout;
    Work work;
    for (const Encoder& encoder : model_.encoders) {
      const RowCounts& rows = job().data.rows[encoder.row_kind()];
      if (const std::optional<int32_t> fed = layout.fed_stage(encoder)) {
        work += encoding_work(model_, encoder, *fed + 1, rows.distinct, rows.longest);
      }
    }
    return hardware().rates(options_.format.precision).seconds(work) * std::min(share_of_data, 1.0);
  }

  bool has_samples() const { return !options_.samples.requests.empty(); }

  Job with_samples(int64_t sequences) {
    const ServingJob& sampling =
        sampling_.emplace(options_.samples.job(model_, options_.format.precision, sequences));
    Job lending = job();
    lending.lent = memory_to_lend(model_, sampling, hardware());
    return lending;
  }

  void check_smallest(const Plan& smallest) {
    if (has_samples() && options_.ranks.count > 1) {
      refuse("--sample-prompts is for one process, as no rank holds all the weights");
    }
    const Plan& least =
        has_samples() ? smallest_plan(model_, with_samples(1), hardware(), budgets()) : smallest;
    check_memory(least.ram_bytes, least.vram_bytes, budgets());
  }

  // The sizes that decide the result are chosen without the samples, which get what those leave.
  // Each token of the answers takes a pass over the weights, so as many as fit share it.
  void make_room_for_samples(const DiskNeeds& disk) {
    const int64_t chunk_tokens = scenario_.plan.layout.shape.chunk_tokens;
    for (const int64_t sequences : {16, 4, 1}) {
      Job lending = with_samples(sequences);
      lending.micro_batch_tokens = chunk_tokens;
      if (std::optional<Plan> plan = find_plan(model_, lending, hardware(), budgets())) {
        job().lent = lending.lent;
        scenario_.plan = std::move(*plan);
        return;
      }
    }
    job() = with_samples(1);
    choose_plan(disk);
    remarks_.warnings.push_back(
        fmt::format("to leave room for --sample-prompts, micro-batches have {} tokens and not {}, "
                    "so sums round differently",
                    scenario_.plan.layout.shape.chunk_tokens, chunk_tokens));
  }

  // A probe must not take more memory than the run will.
  void probe(const Plan& smallest) {
    const bool large = request_.is_dry_run ||
                       smallest.ram_bytes - budgets().baseline_bytes >= kLargeProbeBytes + 8 * kMiB;
    const bool roomy =
        request_.device.torch_device().is_cpu() ||
        budgets().vram_bytes - request_.device.reserved_bytes() >= kLargeGpuProbeBytes;
    try {
      profile_machine(request_.device,
                      {request_.scratch_folder,
                       {options_.format.precision},
                       large && roomy ? ProbeSize::kLarge : ProbeSize::kSmall,
                       false,
                       request_.before_probe},
                      hardware());
    } catch (const Error& error) {
      remarks_.warnings.push_back(
          fmt::format("some rates are assumed, as a probe failed: {}", error.what()));
    }
  }

  // The sizes that a checkpoint recorded come first, as they keep the bits of an unbroken run.
  std::optional<Plan> find_preferred_plan() {
    if (request_.micro_batch_tokens && !job().micro_batch_tokens) {
      Job same = job();
      same.micro_batch_tokens = request_.micro_batch_tokens;
      if (std::optional<Plan> plan = find_plan(model_, same, hardware(), budgets())) return plan;
    }
    return find_plan(model_, job(), hardware(), budgets());
  }

  void choose_plan(const DiskNeeds& disk) {
    std::optional<Plan> plan = disk.leaves_room() ? find_preferred_plan() : std::nullopt;
    if (!plan) {
      // The next start may hold a little more, and that can put a whole entry on disk.
      Budgets next = budgets();
      const int64_t floor_bytes = smallest_plan(model_, job(), hardware(), next).ram_bytes;
      next.baseline_bytes += std::clamp<int64_t>(next.ram_bytes - floor_bytes, 0, 2 * kMiB);
      const int64_t least = least_scratch_bytes(model_, job(), hardware(), next);
      const std::string shortage = disk.describe_shortage(least);
      if (!request_.is_dry_run || options_.disk_bytes.value_or(least) < least) {
        refuse("{}", shortage);
      }
      remarks_.fall_short(shortage);
      budgets().disk_bytes = options_.disk_bytes.value_or(INT64_MAX);
      plan = find_preferred_plan();
    }
    scenario_.plan = std::move(plan).value_or(Plan());
  }

  // Each rank has planned for its own memory. Where they must be alike, the most frugal choice
  // holds. Attention is recomputed by all who share it, or by none.
  void agree_with_ranks(const DiskNeeds& disk) {
    const StepShape own = scenario_.plan.layout.shape;
    Lockstep agreed{own.whole_head, own.halves_inputs};
    int64_t chunk_tokens = own.chunk_tokens;
    bool all_alike = true;
    const Json choices = {own.whole_head, own.halves_inputs, own.chunk_tokens};
    for (const Json& theirs : group().exchange("plan", choices)) {
      agreed.whole_head = agreed.whole_head && theirs[0];
      agreed.halves_inputs = agreed.halves_inputs || theirs[1];
      chunk_tokens = std::min(chunk_tokens, theirs[2].get<int64_t>());
      all_alike = all_alike && theirs == choices;
    }
    job().micro_batch_tokens = chunk_tokens;
    job().lockstep = agreed;
    if (!all_alike) choose_plan(disk);

    const Layout& layout = scenario_.plan.layout;
    std::vector<bool> recomputed(layout.stages.size());
    for (int32_t stage = 0; stage < std::ssize(recomputed); ++stage) {
      recomputed[stage] = layout.is_recomputed(stage);
    }
    agreed.recomputed = recomputed;
    for (const Json& theirs : options_.team.sequence.exchange("recomputed", recomputed)) {
      for (size_t stage = 0; stage < recomputed.size(); ++stage) {
        if (theirs[stage]) agreed.recomputed[stage] = true;
      }
    }
    if (agreed.recomputed == recomputed) return;
    job().lockstep = agreed;
    choose_plan(disk);
  }

  void note_micro_batches() {
    const int64_t chunk_tokens = scenario_.plan.layout.shape.chunk_tokens;
    if (request_.micro_batch_tokens.value_or(chunk_tokens) != chunk_tokens) {
      remarks_.notes.push_back(fmt::format(
          "micro-batches have {} tokens, and not the checkpoint's {}, so sums round differently",
          chunk_tokens, request_.micro_batch_tokens.value_or(0)));
    }
  }

  void choose_batch(const DiskNeeds& disk) {
    grow_batch(scenario_, kLeastStepsInAnEpoch);
    const Json least = std::ranges::min(group().exchange("batch", job().batch_tokens));
    if (std::exchange(job().batch_tokens, least.get<int64_t>()) != least) choose_plan(disk);
    const Prediction& step = scenario_.plan.prediction;
    const bool hidden = step.wait_seconds < 0.1 * step.step_seconds;
    const char* reason =
        job().batch_tokens == least_batch_tokens() ? "enough here" : "to hide transfers";
    remarks_.notes.push_back(fmt::format(
        "the plan chose --batch-tokens {} ({}). That choice changes the result: give the flag to "
        "fix it",
        job().batch_tokens,
        hidden ? reason
               : "a larger batch would gain too little, not fit, or leave too few updates"));
  }

  void add_totals(Json& json, const DiskNeeds& disk) {
    const Prediction& step = scenario_.plan.prediction;
    const auto checkpoint_bytes = static_cast<double>(disk.checkpoint_bytes());
    double steps_between_saves = INFINITY;
    if (options_.saves()) {
      const double seconds =
          checkpoint_interval_seconds(checkpoint_bytes / hardware().disk.write_bytes_per_second);
      steps_between_saves = options_.save_every ? static_cast<double>(*options_.save_every)
                                                : std::ceil(seconds / step.step_seconds);
      json["checkpoint_interval_seconds"] = steps_between_saves * step.step_seconds;
    }
    json.update({{"checkpoint_bytes", disk.checkpoint_bytes()},
                 {"checkpoints_on_disk", disk.checkpoints()},
                 {"export_bytes", disk.export_bytes()}});
    const auto written_in = [&](double steps) {
      return steps * static_cast<double>(step.disk_write_bytes) +
             std::floor(steps / steps_between_saves) * checkpoint_bytes;
    };
    double written = written_in(24 * 3600 / step.step_seconds);
    const char* span = "each day of this run writes";
    if (request_.data != nullptr || options_.steps) {
      const int64_t steps = request_.data != nullptr
                                ? count_steps(options_, *request_.data, job().batch_tokens)
                                : options_.steps.value_or(0);
      const auto left = static_cast<double>(steps - request_.steps_done);
      // An epoch's last step is short, which counts where there are few.
      const double per_epoch =
          static_cast<double>(job().data.tokens) / static_cast<double>(step.tokens);
      const double unfilled = 1 - per_epoch / std::ceil(per_epoch);
      written = written_in(left) + static_cast<double>(disk.export_bytes());
      span = "this run writes";
      // References, and a step's mismatches, each take a forward pass: about a third of a step.
      const Objective::Needs needs = options_.needs();
      const double referenced =
          needs.references && request_.steps_done == 0 ? std::min(left, std::ceil(per_epoch)) : 0;
      const double scored = (needs.mismatches ? left + 2 * referenced : referenced) / 3;
      json.update(
          {{"updates", steps},
           {"steps_done", request_.steps_done},
           {"hours", ((left + scored) * (step.step_seconds - unfilled * step.compute_seconds) +
                      encoding_seconds(left / per_epoch)) /
                         3600},
           {"terabytes_written", written / 1e12}});
    }
    const auto endurance = static_cast<double>(hardware().disk.endurance_bytes);
    if (written > kHeavyWear * endurance) {
      remarks_.warnings.push_back(
          fmt::format("heavy SSD wear: {} {:.1f} TB, or {:.0f}% of the life of a drive rated for "
                      "{:.0f} TB\n  A "
                      "larger --batch-tokens or --ram, or a leaner --optimizer, writes less.",
                      span, written / 1e12, 100 * written / endurance, endurance / 1e12));
    }
  }

  const PlanRequest& request_;
  const TrainingOptions& options_;
  const Model& model_;
  Scenario scenario_{&model_};
  std::optional<ServingJob> sampling_;
  Remarks remarks_{request_.is_dry_run, true, model_.notes, request_.device.warnings};
};

}  // namespace

Forecast make_forecast(const PlanRequest& request) { return Forecaster(request).run(); }

}  // namespace headrace
