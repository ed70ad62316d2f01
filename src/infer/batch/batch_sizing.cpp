#include "infer/batch/batch_sizing.h"

#include <cmath>

#include "base/error.h"
#include "plan/hardware/profile.h"
#include "plan/serving/serving_forecast.h"

namespace headrace {
namespace {

constexpr int64_t kMaxBatchSequences = 4096;
constexpr int64_t kMaxBatchStep = int64_t{1} << 17;
// One layer computes, while the one before it leaves and the one after it arrives.
constexpr int64_t kRingLayers = 3;
// Of plans that are this close to the quickest, the smallest is taken.
constexpr double kCloseEnough = 1.02;
// Packing the weights and starting the kernels cost a pass about as much as this many tokens.
constexpr double kPassTokens = 24;

enum class PoolKind : uint8_t { kOneLayer, kAllLayers, kSpilling };

struct BatchSize {
  PoolKind kind = PoolKind::kAllLayers;
  int64_t context_tokens = 0;
  int64_t sequences = 0;
  int64_t step_tokens = 0;
  double at_once = 1;  // Requests that run.
  int64_t blocks = 0;  // That they usually hold.

  // With the cache that comes before the weights.
  ServingJob applied_to(ServingJob job, const CacheLayout& layout) const {
    job.context_tokens = context_tokens;
    job.sequences = sequences;
    job.step_tokens = step_tokens;
    const auto running = static_cast<int64_t>(std::max(at_once, 1.0));
    CacheSize& cache = job.least_cache.emplace(
        CacheSize{std::max(blocks, ceil_div(context_tokens, kBlockTokens))});
    // Two more windows are for the prefixes that later requests go on from.
    const int64_t in_windows = layout.window_slots(running + 2, step_tokens);
    if (kind != PoolKind::kOneLayer) cache.window_blocks = std::min(cache.blocks, in_windows);
    cache.states = running + 1;
    job.cache_tokens = cache.blocks * kBlockTokens;
    job.spills_layers = kind == PoolKind::kSpilling;
    if (kind != PoolKind::kAllLayers) job.pool_layers = job.spills_layers ? kRingLayers : 1;
    return job;
  }
};

// It takes the least memory of all that keep what the job states.
BatchSize smallest_size(const ServingJob& job, const Workload& workload, bool can_spill) {
  const int64_t context =
      std::min(workload.longest_sequence, job.context_tokens.value_or(INT64_MAX));
  const int64_t sequences = job.sequences.value_or(1);
  return {can_spill ? PoolKind::kSpilling : PoolKind::kAllLayers, std::max<int64_t>(context, 2),
          sequences, job.step_tokens.value_or(std::max(kBlockTokens, sequences))};
}

class BatchSizer {
 public:
  BatchSizer(const Model& model, const ServingJob& job, const Workload& workload,
             const Hardware& hardware, const Budgets& budgets, bool needs_whole_blocks,
             const Drafters& drafters)
      : model_(model),
        job_(job),
        work_(workload),
        hardware_(hardware),
        budgets_(budgets),
        needs_whole_blocks_(needs_whole_blocks),
        drafters_(drafters) {}

  ServingPlan run() {
    if (!needs_whole_blocks_ && layout_.can_take_turns(1) && work_.label_rows > 0) {
      try_sizes(PoolKind::kOneLayer);
    }
    try_sizes(PoolKind::kAllLayers);
    if (smallest_.kind == PoolKind::kSpilling) try_sizes(PoolKind::kSpilling);
    if (tried_.empty()) return plan_with(smallest_, drafters_);
    const double least = std::ranges::min(tried_, {}, &Candidate::seconds).seconds;
    const auto is_close = [&](const Candidate& own) { return own.seconds <= least * kCloseEnough; };
    return plan_with(std::ranges::find_if(tried_, is_close)->size, drafters_);
  }

 private:
  struct Candidate {
    BatchSize size;
    double seconds = 0;
  };

  // Means over the sequences.
  double mean(int64_t total) const {
    return static_cast<double>(total) / static_cast<double>(std::max<int64_t>(work_.sequences, 1));
  }
  double shared_tokens() const {
    return mean(std::max<int64_t>(work_.prompt_tokens - work_.unshared_tokens, 0));
  }
  int64_t all_tokens() const {
    const int64_t prefill =
        std::max(work_.unshared_tokens - work_.borrowed_tokens, work_.sequences);
    return std::max<int64_t>(
        std::max(prefill, work_.scored_tokens) + work_.answer_tokens - work_.sequences, 1);
  }
  // The rows of logits that a sequence takes in a step. A plan has as many of them as sequences.
  int64_t logit_rows() const {
    return std::max(work_.label_rows,
                    1 + work_.scored_tokens / std::max<int64_t>(work_.answer_tokens, 1));
  }
  int64_t most_blocks() const {
    return job_.cache_tokens ? ceil_div(*job_.cache_tokens, kBlockTokens) : INT32_MAX;
  }

  // That the sequences of a step usually hold.
  int64_t blocks_for(const BatchSize& size) const {
    const double at_once = size.at_once;
    const double tokens = size.kind == PoolKind::kOneLayer
                              ? static_cast<double>(size.step_tokens) +
                                    at_once * (kBlockTokens + mean(work_.borrowed_tokens))
                              : shared_tokens() + at_once * mean(work_.blocks) * kBlockTokens;
    return std::min({ceil_div(std::llround(tokens), kBlockTokens),
                     work_.most_blocks + work_.sequences, most_blocks()});
  }

  // Steps of growing size, each with the sequences that it takes to keep it full.
  void try_sizes(PoolKind kind) {
    const int64_t least = std::max<int64_t>(work_.label_rows, 1);
    const int64_t most =
        std::clamp<int64_t>(work_.sequences * least + work_.scored_tokens, 1, kMaxBatchSequences);
    const int64_t usual_step = hardware_.device.is_gpu ? 4096 : 512;
    const bool is_whole = kind == PoolKind::kOneLayer;
    const int64_t context = smallest_.context_tokens;
    std::pair<int64_t, int64_t> last;
    for (int64_t tokens = 1; tokens <= kMaxBatchStep; tokens += tokens < 64 ? tokens : tokens / 3) {
      // Lengths differ, and a sequence that is still in prefill holds a place too.
      const int64_t wanted = ceil_div(
          5 * tokens * (work_.answer_tokens * least + work_.scored_tokens), 4 * all_tokens());
      const int64_t sequences = job_.sequences.value_or(std::min(std::max(wanted, least), most));
      const int64_t step = job_.step_tokens.value_or(
          std::max({tokens, sequences, std::min(usual_step, sequences * kBlockTokens),
                    is_whole ? context : 0}));
      if (is_whole && (step < context || std::min(sequences, step) < least)) return;
      if (std::exchange(last, {sequences, step}) == std::pair(sequences, step)) continue;
      BatchSize size{kind, context, std::min(sequences, step), step};
      size.at_once = static_cast<double>(size.sequences) / static_cast<double>(logit_rows());
      size.blocks = blocks_for(size);
      try {
        tried_.push_back({size, predict(plan_with(size), kind)});
      } catch (const InputError&) {
        return;
      }
      if (sequences >= most && step >= all_tokens()) return;
    }
  }

  ServingPlan plan_with(const BatchSize& size,
                        const Drafters& drafters = {Speculation::kOff}) const {
    ServingJob job = size.applied_to(job_, layout_);
    // What the weights leave is for answers that are longer than expected.
    if (size.kind == PoolKind::kAllLayers) {
      const int64_t useful =
          std::min({work_.most_blocks + size.sequences,
                    size.sequences * ceil_div(size.context_tokens, kBlockTokens), most_blocks()});
      job.cache_tokens = std::max(job.cache_tokens, std::optional(useful * kBlockTokens));
    }
    // The order leaves no block to come back to, so a tier below the pool only leads further down.
    job.grows_ram_tier = needs_whole_blocks_;
    Budgets rest = budgets_;
    rest.baseline_bytes += size.sequences * work_.sequence_bytes;
    return plan_speculation(model_, job, drafters, hardware_, rest);
  }

  // A sum, as steps that only decode cannot hide their transfers behind others' prefill.
  double predict(const ServingPlan& plan, PoolKind kind) {
    // Without a cache, each step computes the shared prefix again.
    const double again = kind == PoolKind::kOneLayer ? shared_tokens() : 0;
    const double room = static_cast<double>(plan.pool.blocks) - shared_tokens() / kBlockTokens;
    const double at_once =
        std::min(static_cast<double>(plan.most_running()) / static_cast<double>(logit_rows()),
                 std::max(room / std::max(mean(work_.blocks), 0.01), 1.0));
    const auto tokens = static_cast<double>(all_tokens());
    const double steps = std::max(
        {tokens / std::max(static_cast<double>(plan.step_tokens) - again, 1.0),
         static_cast<double>(work_.answer_tokens) / at_once,
         static_cast<double>(work_.scored_tokens) / static_cast<double>(plan.sequences), 1.0});
    const StepTime step =
        predict_step(plan, model_, rates_, std::llround(std::ceil(tokens / steps)), 1);
    const auto spilled =
        static_cast<double>(kind == PoolKind::kSpilling ? plan.ram_pool_bytes() : 0);
    double moving = step.disk_seconds + step.link_seconds + spilled / rates_.link.bytes_per_second;
    // A plan that only fits by reading less far ahead waits longer.
    const Footprint buffers = footprint_of({}, plan.slots);
    const auto ahead = static_cast<double>(buffers.ram_bytes + buffers.device_bytes + 1);
    if (plan.streams) {
      most_ahead_ = std::max(most_ahead_, ahead);
      moving *= 2 - ahead / most_ahead_;
    }
    const double passes = steps + static_cast<double>(work_.longest_answer - 1);
    return (tokens + again * (steps - 1) + passes * kPassTokens) * token_seconds(plan) +
           passes * (moving + step.memory_seconds);
  }

  double token_seconds(const ServingPlan& plan) const {
    constexpr int64_t kMany = 4096;
    return predict_step(plan, model_, rates_, kMany, kMany).compute_seconds / kMany;
  }

  const Model& model_;
  const ServingJob& job_;
  const Workload& work_;
  const Hardware& hardware_;
  const Budgets& budgets_;
  const bool needs_whole_blocks_;
  const Drafters& drafters_;
  const CacheLayout layout_ = CacheLayout::of(model_, job_.precision, job_.has_int8_cache);
  const BatchSize smallest_ = smallest_size(
      job_, work_,
      !hardware_.shares_memory() && !needs_whole_blocks_ && layout_.can_take_turns(kRingLayers));
  const Hardware rates_ = with_usual_rates(hardware_);
  double most_ahead_ = 0;
  std::vector<Candidate> tried_;
};

}  // namespace

ServingPlan plan_batch(const Model& model, const ServingJob& job, const Workload& workload,
                       const Hardware& hardware, const Budgets& budgets, bool needs_whole_blocks,
                       const Drafters& drafters) {
  return BatchSizer(model, job, workload, hardware, budgets, needs_whole_blocks, drafters).run();
}

ServingSetup set_up_batch(ServingOptions options, const Workload& workload, const Model& model,
                          const Device& device) {
  const ServingJob job = options.job;
  const bool keeps_blocks = options.kv_dir || options.shared_tier.make;
  // This measures the budgets, and refuses those in which not even one request fits.
  const CacheLayout layout = CacheLayout::of(model, job.precision, job.has_int8_cache);
  const BatchSize smallest = smallest_size(
      job, workload,
      !device.shares_host_memory() && !keeps_blocks && layout.can_take_turns(kRingLayers));
  options.job = smallest.applied_to(job, layout);
  const int64_t held_bytes = smallest.sequences * workload.sequence_bytes;
  options.front_bytes += held_bytes;
  const std::optional<Speculation> wanted = std::exchange(options.speculation, Speculation::kOff);
  ServingSetup setup = set_up_serving(options, model, device);
  // Scores need no drafts. Unasked, a model drafts only where few answers share each pass.
  if (workload.longest_answer > 1) options.speculation = wanted;
  options.answers_are_short = workload.longest_answer < kBlockTokens || workload.sequences > 8;
  setup.budgets.baseline_bytes -= held_bytes;
  const std::filesystem::path scratch = options.disk.value_or(cache_folder());
  setup.plan = plan_batch(model, job, workload, describe_machine(device, scratch), setup.budgets,
                          keeps_blocks, drafters_for(options, model));
  setup.budgets.baseline_bytes += setup.plan.sequences * workload.sequence_bytes;
  if (setup.plan.disk_bytes > 0) setup.scratch_folder = choose_scratch(scratch, scratch);
  setup.json.update(to_json(setup.plan, model));
  setup.json["kv_pool_layers"] = setup.plan.pool_layers.value_or(layout.layers());
  setup.json["kv_layers"] = layout.layers();
  return setup;
}

}  // namespace headrace
