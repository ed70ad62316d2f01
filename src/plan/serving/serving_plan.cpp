#include "plan/serving/serving_plan.h"

#include <cmath>
#include <numbers>
#include <numeric>
#include <set>

#include "base/bisect.h"
#include "base/error.h"
#include "plan/hardware/machine.h"
#include "plan/serving/expert_cache.h"
#include "plan/serving/host_share.h"
#include "plan/serving/serving_memory.h"
#include "plan/training/overheads.h"

namespace headrace {
namespace {

constexpr int64_t kLoadSliceBytes = 2 * kMiB;
constexpr int64_t kMaxCacheTokens = int64_t{1} << 22;
// Page-locked memory is taken at once, and more than this is seldom worth a slow start.
constexpr int64_t kMaxRamTierBytes = 16 * kGiB;

// The cache first grows to one context of up to this length.
constexpr int64_t kLongContextTokens = 32768;
// It then grows by sequences of this length, which sets the shares of its groups.
constexpr int64_t kUsualBlocks = 2048 / kBlockTokens;

constexpr int64_t kUsualMediaRows = 2048;
constexpr int64_t kLeastStepDivisor = 16;

// What a plan is sized by, from the most generous down.
struct Allowance {
  int64_t context_tokens;
  int64_t step_divisor;
  int64_t depth;   // Of reading ahead.
  int64_t states;  // Recurrent ones, that come before the weights.
};

// Within a group, any allowance is better than streaming. Across them, the context comes first.
const std::array<std::vector<Allowance>, 3> kAllowances = {
    {{{4096, 1, 3, 8}, {4096, 1, 2, 8}, {4096, 4, 2, 2}},
     {{2048, 4, 2, 2}},
     {{512, kLeastStepDivisor, 1, 1}}}};

class ServingPlanner {
 public:
  ServingPlanner(const Model& model, const ServingJob& job, const Hardware& hardware,
                 const Budgets& budgets, bool takes_media)
      : model_(model), job_(job), hardware_(hardware), budgets_(budgets) {
    plan_.media_rows = takes_media ? 1 : 0;
    plan_.precision = job.precision;
    plan_.pool_layers = job.pool_layers;
    plan_.draft_rows = job.draft_rows;
    plan_.state_width = job.state_width;
    if (has_device()) plan_.host_rows = job.host_rows.value_or(rows_worth_the_host(hardware));
    lay_out();
    HEADRACE_CHECK(!job.pool_layers || plan_.cache.can_take_turns(0),
                   "this model needs every layer of its cache at once");
    rank_parameters();
  }

  ServingPlan run() {
    const int64_t all = std::ssize(ranking_);
    const auto fits_whole = [&](const Allowance& allowance) {
      allow(allowance, false);
      return place(all, all);
    };
    const auto fits_streamed = [&](const Allowance& allowance) {
      allow(allowance, true);
      return place_most(most_on_device());
    };
    // Weights on the device pass through RAM as they load, which the smallest budgets cannot spare.
    const auto fits_at_all = [&](const Allowance& allowance) {
      allow(allowance, true);
      return place_most(vectors_);
    };
    for (const std::vector<Allowance>& group : kAllowances) {
      if (std::ranges::any_of(group, fits_whole) || std::ranges::any_of(group, fits_streamed) ||
          std::ranges::any_of(group, fits_at_all)) {
        grow_media_rows();
        grow_expert_cache();
        grow_cache();
        grow_into_draft();
        return std::move(plan_);
      }
    }
    refuse_budgets();
  }

  ServingPlan run_resident() {
    allow(kAllowances.back().back(), false);
    plan_.ram_pool.reset();
    place(std::ssize(ranking_), std::ssize(ranking_));
    return std::move(plan_);
  }

 private:
  bool has_device() const { return !hardware_.shares_memory(); }
  int64_t longest_context() const { return job_.context_tokens.value_or(model_.max_positions); }

  void lay_out() {
    std::set<ParameterId> skipped;
    for (const int32_t stage : job_.skipped_stages) {
      const std::vector<ParameterId>& own = model_.stage(stage).parameters();
      skipped.insert(own.begin(), own.end());
    }
    for (const Parameter& parameter : model_.parameters) {
      const bool is_own = plan_.parameters.size() < model_.own().size();
      if (plan_.media_rows == 0 && is_own && parameter.part != Part::kLanguageModel) {
        plan_.parameters.push_back(plan_.add_absent("an encoder's"));
        continue;
      }
      if (skipped.contains(static_cast<ParameterId>(plan_.parameters.size()))) {
        plan_.parameters.push_back(plan_.add_absent("a skipped stage's"));
        continue;
      }
      const int64_t panel_values = kPanelColumns * parameter.size() / parameter.shape[0];
      const int64_t slice_values =
          parameter.transposed || parameter.shape.size() == 1
              ? parameter.size()
              : round_up(kLoadSliceBytes / size_of(parameter.stored_type()), panel_values);
      plan_.parameters.push_back(plan_.add_weights(parameter, slice_values));
    }
    plan_.lay_out_calls(model_, job_);
  }

  // In the order of their claim on fast memory: vectors, adapters, matrices, MLPs that the host can
  // compute, experts, tables that are only looked up, and encoders, which a medium passes but once.
  // Any number of the matrices is spread evenly over a pass, so that transfers never pause.
  void rank_parameters() {
    std::vector<double> claims(ranking_.size());
    for (const StageCall& call : plan_.calls) {
      if (!suits_the_host(plan_, model_, call)) continue;
      for (const ParameterId id : call.parameters) {
        claims[id] = 2 + std::fmod(call.stage * std::numbers::phi, 1.0);
      }
    }
    const auto claim = [&](ParameterId id) {
      if (plan_.roles[id].is_expert) return 3.0;
      if (model_.parameters[id].shape.size() != 2) return 0.0;
      if (id >= std::ssize(model_.own())) return 0.5;
      if (model_.head && model_.parameters[id].part != Part::kLanguageModel) return 5.0;
      if (!plan_.roles[id].is_multiplied) return 4.0;
      return std::max(claims[id], 1 + std::fmod(id * std::numbers::phi, 1.0));
    };
    std::iota(ranking_.begin(), ranking_.end(), 0);
    std::ranges::stable_sort(ranking_, {}, claim);
    vectors_ = std::ranges::count(ranking_, 0.0, claim);
    first_expert_ = std::ranges::lower_bound(ranking_, 3.0, {}, claim) - ranking_.begin();
    end_of_experts_ = first_expert_ + std::ranges::count(ranking_, 3.0, claim);
  }

  // A step that streams the weights takes more tokens to pay for them.
  void allow(const Allowance& allowance, bool streams) {
    const int64_t on_cpu = streams ? 1024 : 512;
    const int64_t usual = hardware_.device.is_gpu ? 4096 : on_cpu;
    plan_.step_tokens = job_.step_tokens.value_or(usual / allowance.step_divisor);
    int64_t sequences = (hardware_.device.is_gpu ? 256 : 64) / allowance.step_divisor;
    if (plan_.cache.encoder) sequences /= 4;  // Each has the keys of all an encoder's rows.
    plan_.sequences =
        model_.head ? std::min(job_.sequences.value_or(sequences), plan_.step_tokens) : 1;
    allow_media(allowance);
    const int64_t tokens =
        job_.context_tokens.value_or(std::min(allowance.context_tokens, model_.max_positions));
    CacheSize one{ceil_div(std::min(tokens, job_.cache_tokens.value_or(tokens)), kBlockTokens)};
    one.window_blocks =
        std::min(one.blocks, std::max(plan_.cache.window_slots(1, plan_.step_tokens),
                                      allowance.context_tokens / kBlockTokens));
    plan_.pool = one;
    // All but the smallest plan keep a state for each sequence that is asked for.
    plan_.pool.states =
        1 + (job_.sequences && allowance.states > 1 ? plan_.sequences
                                                    : std::min(plan_.sequences, allowance.states));
    // A context that is left open gets as much room as the states of the usual sequences.
    if (plan_.cache.block_bytes() > 0 && !job_.context_tokens && !job_.cache_tokens) {
      const int64_t others = std::min(plan_.sequences, allowance.states) - 1;
      plan_.pool.blocks += others * plan_.cache.state_bytes() / plan_.cache.block_bytes();
    }
    plan_.pool = job_.least_cache.value_or(plan_.pool);
    plan_.pool.encodings = plan_.cache.encoder ? plan_.sequences : 0;
    plan_.pool.draft_states = job_.draft_states;
    if (has_device() && !job_.pool_layers) plan_.ram_pool = one;
    depth_ = allowance.depth;
  }

  // Small media share a pass, and their features are kept.
  void allow_media(const Allowance& allowance) {
    if (plan_.media_rows == 0) return;
    const int64_t usual = kUsualMediaRows / allowance.step_divisor;
    int64_t rows = model_.attended_encoder() != nullptr ? 1 : usual;
    for (const Encoder& encoder : model_.encoders) {
      const Geometry& own = encoder.geometry;
      rows = std::max(rows, std::min(own.max_rows,
                                     own.least_rows * kLeastStepDivisor / allowance.step_divisor));
    }
    plan_.set_media_rows(model_, job_.media_rows.value_or(rows));
    if (plan_.feature_rows > 0) plan_.feature_rows = std::max(plan_.feature_rows, usual);
  }

  // For the largest image that an encoder takes, if the weights leave the room.
  void grow_media_rows() {
    if (plan_.media_rows == 0 || job_.media_rows ||
        std::ranges::any_of(model_.encoders, &Encoder::is_bidirectional)) {
      return;
    }
    int64_t most = plan_.media_rows;
    for (const Encoder& encoder : model_.encoders) most = std::max(most, encoder.geometry.max_rows);
    const int64_t kept_rows = plan_.feature_rows;
    const auto fit = [&](int64_t rows) {
      plan_.set_media_rows(model_, rows);
      plan_.feature_rows = std::max(plan_.feature_rows, kept_rows);
      return fits();
    };
    fit(largest_where(plan_.media_rows, most, fit));
  }

  // The first parameters go where the device computes, and those up to `in_memory` into RAM.
  // Unless a tier holds every expert, it is home to none, and the room is their cache.
  bool place(int64_t nearest, int64_t in_memory) {
    if (nearest < end_of_experts_) nearest = std::min(nearest, first_expert_);
    if (in_memory < end_of_experts_) in_memory = std::min(in_memory, first_expert_);
    std::vector<Home> homes(ranking_.size(), Home::kFile);
    for (int64_t rank = 0; rank < in_memory; ++rank) {
      homes[ranking_[rank]] = rank < nearest && has_device() ? Home::kDevice : Home::kRam;
    }
    plan_.place_weights(model_, hardware_, homes, depth_);
    return fits();
  }

  int64_t most_on_device() {
    if (!has_device()) return vectors_;
    return largest_where(vectors_, std::ssize(ranking_), [&](int64_t count) {
      // The slots differ with the homes of the others.
      return std::ranges::all_of(std::array{count, std::ssize(ranking_)}, [&](int64_t in_memory) {
        place(count, in_memory);
        return plan_.vram_bytes <= budgets_.vram_bytes;
      });
    });
  }

  // With as many of the others in RAM as fit.
  bool place_most(int64_t nearest) {
    const auto fit = [&](int64_t in_memory) { return place(nearest, in_memory); };
    return fit(largest_where(nearest, std::ssize(ranking_), fit));
  }

  void grow_expert_cache() {
    for (int64_t& cached : plan_.cached_experts) {
      const auto fit = [&](int64_t count) {
        cached = count;
        plan_.slots = slots_with_experts(plan_, !has_device());
        return fits();
      };
      fit(largest_where(cached, std::max(cached, count_experts(plan_)), fit));
    }
  }

  // A tree of drafts takes a block for each of its forks.
  int64_t useful_blocks() const {
    return std::min(kMaxCacheTokens / kBlockTokens,
                    plan_.sequences * ceil_div(longest_context(), kBlockTokens)) +
           job_.draft_rows / 2;
  }

  // Each sequence may also leave a window or a state behind, for a later one to go on from.
  void grow_cache() {
    const int64_t useful = useful_blocks();
    const int64_t kept = 2 * plan_.sequences + 2;
    const int64_t period = plan_.cache.state_period();
    const int64_t asked = job_.cache_tokens ? ceil_div(*job_.cache_tokens, kBlockTokens) : useful;
    const int64_t one_context =
        ceil_div(std::min(longest_context(), kLongContextTokens), kBlockTokens);
    grow(plan_.pool, {std::min(asked, one_context), 0, 0}, 0, INT64_MAX);
    grow(plan_.pool,
         {asked, plan_.cache.window_slots(kept, plan_.step_tokens), kept + asked / period},
         plan_.cache.window_blocks(), INT64_MAX);
    // Every block of a window passes through this tier.
    if (!plan_.ram_pool || plan_.pool_layers || !job_.grows_ram_tier) return;
    grow(*plan_.ram_pool, {useful, useful, kept + useful / period}, kUsualBlocks, kMaxRamTierBytes);
  }

  // The cache that is there so far is all that there is while the drafter lives.
  void grow_into_draft() {
    if (job_.lent_bytes == 0) return;
    plan_.blocks_beside_draft = plan_.pool.blocks;
    budgets_.baseline_bytes -= job_.lent_bytes;
    const int64_t most =
        job_.cache_tokens ? ceil_div(*job_.cache_tokens, kBlockTokens) : useful_blocks();
    grow(plan_.pool, {most, 0, 0}, 0, INT64_MAX);
  }

  void grow(CacheSize& size, const CacheSize& most, int64_t window_blocks, int64_t most_bytes) {
    const CacheSize least = size;
    const auto fit = [&](int64_t blocks) {
      const auto grown = [&](int64_t from, int64_t to, int64_t each) {
        return std::max(from,
                        std::min(to, from + blocks * std::min(each, kUsualBlocks) / kUsualBlocks));
      };
      size.blocks = grown(least.blocks, most.blocks, kUsualBlocks);
      size.window_blocks =
          grown(least.window_blocks, std::min(most.window_blocks, size.blocks), window_blocks);
      size.states =
          grown(least.states, most.states, ceil_div(kUsualBlocks, plan_.cache.state_period()));
      return fits() && plan_.cache.bytes(size) <= most_bytes;
    };
    fit(largest_where(0, kUsualBlocks * std::max(most.blocks, most.states), fit));
  }

  bool fits() {
    // A drafter with no blocks works in its target's.
    const int64_t held = plan_.pool.blocks > 0 ? plan_.pool.blocks * kBlockTokens : INT64_MAX;
    plan_.context_tokens = std::min(longest_context(), held);
    if (job_.spills_layers) plan_.ram_pool = plan_.pool;
    const ServingMemory memory(plan_, model_, hardware_);
    const Footprint store = footprint_of(plan_.entries, plan_.slots);
    const bool on_gpu = hardware_.device.is_gpu;
    const int64_t at_hand = plan_.pool_bytes() + plan_.feature_bytes(model_);
    plan_.workspace_bytes = memory.workspace_bytes();
    plan_.process_bytes =
        budgets_.baseline_bytes + memory.engine_bytes() + expert_bookkeeping_bytes(plan_) +
        growth_bytes(plan_.entries, 2 * std::ssize(plan_.entries), hardware_.host.threads, on_gpu);
    plan_.driver_bytes = hardware_.device.reserved_bytes +
                         (on_gpu ? gpu_growth_bytes(model_, plan_.step_tokens) : 0);
    plan_.ram_bytes =
        plan_.process_bytes + store.ram_bytes +
        (has_device() ? std::max(memory.loading_bytes(), memory.host_workspace_bytes()) +
                            plan_.ram_pool_bytes()
                      : std::max(memory.loading_bytes(), plan_.workspace_bytes) + at_hand);
    plan_.vram_bytes =
        has_device() ? plan_.driver_bytes + store.device_bytes + plan_.workspace_bytes + at_hand
                     : 0;
    plan_.disk_bytes = store.disk_bytes;
    return plan_.ram_bytes <= budgets_.ram_bytes && plan_.vram_bytes <= budgets_.vram_bytes;
  }

  [[noreturn]] void refuse_budgets() {
    place(vectors_, vectors_);
    check_memory(plan_.ram_bytes, plan_.vram_bytes, budgets_);
    fail("no plan for inference fits, though the smallest does");
  }

  const Model& model_;
  const ServingJob& job_;
  const Hardware& hardware_;
  Budgets budgets_;
  ServingPlan plan_;
  std::vector<ParameterId> ranking_ = std::vector<ParameterId>(model_.parameters.size());
  int64_t vectors_ = 0;
  int64_t first_expert_ = 0;  // In the ranking.
  int64_t end_of_experts_ = 0;
  int64_t depth_ = 1;
};

ServingPlan plan_for_media(const Model& model, const ServingJob& job, const Hardware& hardware,
                           const Budgets& budgets) {
  const auto plan = [&](bool takes_media) {
    return ServingPlanner(model, job, hardware, budgets, takes_media).run();
  };
  if (model.encoders.empty()) return plan(false);
  if (!model.head || model.attended_encoder() != nullptr) return plan(true);
  if (job.takes_media || !model.has_optional_encoders) return plan(job.takes_media.value_or(true));
  ServingPlan for_text = plan(false);
  try {
    ServingPlan whole = plan(true);
    const int64_t usual = std::min(for_text.context_tokens, kAllowances[0][0].context_tokens);
    return whole.context_tokens >= usual && whole.disk_bytes <= budgets.disk_bytes
               ? std::move(whole)
               : std::move(for_text);
  } catch (const InputError&) {
    return for_text;
  }
}

}  // namespace

std::span<const StageCall> ServingPlan::experts_of(const StageCall& call) const {
  const auto first = calls.begin() + (&call - calls.data()) + 1;
  if (call.kind != Call::Kind::kRoute) return {};
  return {first, std::ranges::find(first, calls.end(), Call::Kind::kMerge, &Call::kind)};
}

void ServingPlan::lay_out_calls(const Model& model, const ServingJob& job) {
  for (int32_t stage = media_rows > 0 ? 0 : model.first_text_stage(); stage < model.stage_count();
       ++stage) {
    if (std::ranges::count(job.skipped_stages, stage) > 0) continue;
    add_calls(model, stage, {.single_experts = true});
  }
  roles.resize(parameters.size());
  for (const StageCall& call : calls) {
    for (const ParameterId id : call.parameters) {
      // The rows that replace some of a tile's are picked out in runs.
      roles[id] = {model.stage(call.stage).has_input() && model.parameters[id].shape.size() == 2 &&
                       (call.tiles.empty() || id == call.tiles[0].id),
                   call.kind == Call::Kind::kExperts};
    }
  }
  cache = CacheLayout::of(model, precision, job.has_int8_cache);
}

void ServingPlan::set_media_rows(const Model& model, int64_t rows) {
  media_rows = rows;
  feature_rows = 0;
  for (const Encoder& encoder : model.encoders) {
    const int64_t tokens = encoder.most_tokens(std::min(rows, encoder.geometry.max_rows));
    feature_rows = std::max(feature_rows, tokens);
    if (encoder.is_bidirectional && rows > 0) {
      step_tokens = std::max(step_tokens, tokens + sequences);
    }
  }
}

void ServingPlan::place_weights(const Model& model, const Hardware& hardware,
                                std::span<const Home> homes, int64_t depth) {
  std::vector<SlotSizer::Demand> demands;
  streams = false;
  for (ParameterId id = 0; id < std::ssize(parameters); ++id) {
    const Parameter& parameter = model.parameters[id];
    ParameterEntries& own = parameters[id];
    if (own.copies == 0) continue;
    Entry& entry = entries[own.weights];
    const bool converts = homes[id] == Home::kFile && !parameter.can_stay_in_file(precision);
    entry.home = converts ? Home::kDisk : homes[id];
    own.is_packed = roles[id].is_multiplied && parameter.has_panels(precision) &&
                    entry.home != Home::kFile && !hardware.device.is_gpu &&
                    !hardware.device.runs_references;
    entry.bytes = entry.part_bytes =
        own.is_packed ? parameter.bytes_in_panels(precision) : parameter.bytes(precision);
    streams = streams || entry.home != (hardware.shares_memory() ? Home::kRam : Home::kDevice);
    demands.push_back({load_uses(id, 0), false});
  }
  for (const StageCall& call : calls) {
    if (call.kind == Call::Kind::kExperts) continue;
    demands.push_back({call.uses});
    if (suits_the_host(*this, model, call)) demands.push_back({on_the_host(call.uses)});
  }
  common_slots =
      SlotSizer(std::move(demands), purposes, hardware.shares_memory()).size(entries, depth);
  cached_experts.fill(depth);
  slots = slots_with_experts(*this, hardware.shares_memory());
}

ServingPlan plan_serving(const Model& model, const ServingJob& job, const Hardware& hardware,
                         const Budgets& budgets) {
  if (job.context_tokens > model.max_positions) {
    refuse("--max-length is more than the model's context of {} tokens", model.max_positions);
  }
  if (job.cache_tokens && job.context_tokens > job.cache_tokens) {
    refuse("--kv-tokens must be at least --max-length");
  }
  ServingPlan plan = plan_for_media(model, job, hardware, budgets);
  if (plan.disk_bytes > budgets.disk_bytes) {
    refuse(
        "weights that are not stored as {} need {} of scratch space, but there is {}\n  Give more "
        "--ram or --disk-size, or name another --disk.",
        model.format == WeightFormat::kPlain ? name_of(job.precision) : name_of(model.format),
        format_size(plan.disk_bytes), format_size(budgets.disk_bytes));
  }
  return plan;
}

ServingPlan plan_resident(const Model& model, const ServingJob& job, const Hardware& hardware) {
  return ServingPlanner(model, job, hardware, {}, false).run_resident();
}

ServingPlan plan_on_trained_weights(const Model& model, const ModelLayout& trained,
                                    const ServingJob& job, const Hardware& hardware) {
  ServingPlan plan{trained};
  plan.calls.clear();
  plan.step_tokens = job.step_tokens.value();
  plan.sequences = job.sequences.value();
  plan.set_media_rows(model, job.media_rows.value_or(0));
  plan.lay_out_calls(model, job);
  plan.context_tokens = job.context_tokens.value();
  const int64_t blocks = plan.sequences * ceil_div(plan.context_tokens, kBlockTokens);
  const int64_t in_windows = plan.cache.window_slots(plan.sequences, plan.step_tokens);
  plan.pool = {blocks, std::min(blocks, in_windows), plan.sequences + 1,
               plan.cache.encoder ? plan.sequences : 0};
  plan.workspace_bytes = ServingMemory(plan, model, hardware).workspace_bytes();
  return plan;
}

LentMemory memory_to_lend(const Model& model, const ServingJob& job, const Hardware& hardware) {
  const ModelLayout any{.precision = job.precision,
                        .parameters = {model.parameters.size(), ParameterEntries()}};
  const ServingPlan plan = plan_on_trained_weights(model, any, job, hardware);
  return {plan.workspace_bytes + plan.pool_bytes() + plan.feature_bytes(model),
          ServingMemory(plan, model, hardware).engine_bytes() + expert_bookkeeping_bytes(plan)};
}

}  // namespace headrace
