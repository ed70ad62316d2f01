#include "plan/serving/serving_plan.h"

#include <cmath>
#include <numbers>
#include <numeric>

#include "base/error.h"
#include "models/blocks/expert_block.h"
#include "ops/linear/quantised.h"
#include "plan/hardware/machine.h"
#include "plan/serving/expert_cache.h"
#include "plan/serving/host_share.h"
#include "plan/training/layout.h"
#include "plan/training/overheads.h"

namespace headrace {
namespace {

constexpr int64_t kLoadSliceBytes = 2 * kMiB;
constexpr int64_t kMaxCacheTokens = int64_t{1} << 22;
// Page-locked memory is taken at once, and more than this is seldom worth a slow start.
constexpr int64_t kMaxRamTierBytes = 16 * kGiB;

// What a plan is sized by, from the most generous down.
struct Allowance {
  int64_t context_tokens;
  int64_t step_divisor;
  int64_t depth;   // Of reading ahead.
  int64_t states;  // Recurrent ones, that come before the weights.
};

// Within a group, any allowance is better than streaming. Across them, the context comes first.
const std::array<std::vector<Allowance>, 3> kAllowances = {
    {{{4096, 1, 3, 8}, {4096, 1, 2, 8}, {4096, 4, 2, 2}}, {{2048, 4, 2, 2}}, {{512, 16, 1, 1}}}};

// The largest value from `low` to `high` that passes, where `low` does.
int64_t largest_where(int64_t low, int64_t high, const std::function<bool(int64_t)>& passes) {
  if (passes(high)) return high;
  while (high - low > 1) {
    const int64_t middle = std::midpoint(low, high);
    (passes(middle) ? low : high) = middle;
  }
  return low;
}

class ServingPlanner {
 public:
  ServingPlanner(const Model& model, const ServingJob& job, const Hardware& hardware,
                 const Budgets& budgets)
      : model_(model), job_(job), hardware_(hardware), budgets_(budgets) {
    plan_.precision = job.precision;
    plan_.cache = cache_layout_of(model, job.precision);
    plan_.pool_layers = std::min(plan_.cache.layers, job.pool_layers.value_or(INT64_MAX));
    HEADRACE_CHECK(plan_.cache.has_layers_in_turn || plan_.pool_layers == plan_.cache.layers,
                   "this model needs every layer of its cache at once");
    if (has_device()) plan_.host_rows = job.host_rows.value_or(rows_worth_the_host(hardware));
    lay_out();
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
        grow_expert_cache();
        grow_cache();
        return std::move(plan_);
      }
    }
    refuse_budgets();
  }

 private:
  bool has_device() const { return !hardware_.shares_memory(); }
  Method method() const {
    const bool on_gpu = hardware_.device.is_gpu;
    const bool references = hardware_.device.runs_references;
    return {job_.precision, on_gpu, references, adapter_rank_,
            has_quantised_ && (on_gpu || references || job_.precision == DType::kF32)};
  }
  int64_t longest_context() const { return job_.context_tokens.value_or(model_.max_positions); }

  void lay_out() {
    for (const Parameter& parameter : model_.parameters) {
      const int64_t panel_values = kPanelColumns * parameter.size() / parameter.shape[0];
      const int64_t slice_values =
          parameter.transposed || parameter.shape.size() == 1
              ? parameter.size()
              : round_up(kLoadSliceBytes / size_of(parameter.stored_type()), panel_values);
      const auto source = static_cast<EntryId>(plan_.entries.size());
      plan_.parameters.push_back({source, source + 1});
      plan_.entries.push_back(source_entry(parameter, slice_values));
      plan_.entries.push_back({.name = parameter.label(), .file_pieces = parameter.file_pieces()});
    }
    for (int32_t stage = 0; stage < model_.stage_count(); ++stage) {
      const Stage& own = model_.stage(stage);
      if (own.table().empty()) add_visit({stage, std::nullopt, own.parameters()}, plan_.visits);
      for (const Tile& tile : own.table()) add_visit({stage, tile, own.parameters()}, plan_.visits);
      if (as_experts(own) == nullptr) continue;
      for (const ExpertBlock::Expert& expert : as_experts(own)->experts()) {
        add_visit({stage, std::nullopt, expert.parameters()}, plan_.visits.back().experts);
        for (const ParameterId id : expert.parameters()) plan_.parameters[id].is_expert = true;
      }
      add_visit({.stage = stage,
                 .parameters = as_experts(own)->parameters_of({ExpertCall::Kind::kMerge}),
                 .merges = true},
                plan_.visits);
    }
    assign_cache(model_, plan_.cache, plan_.visits);
  }

  void add_visit(ServingPlan::Visit visit, std::vector<ServingPlan::Visit>& visits) {
    if (visit.tile) visit.parameters.push_back(visit.tile->id);
    for (const ParameterId id : model_.with_adapters(visit.parameters)) {
      visit.uses.push_back({plan_.parameters[id].weights});
      // The rows that replace some of a tile's are picked out in runs.
      plan_.parameters[id].is_multiplied = visit.stage > 0 &&
                                           model_.parameters[id].shape.size() == 2 &&
                                           (!visit.tile || id == visit.tile->id);
    }
    visits.push_back(std::move(visit));
  }

  // In the order of their claim on fast memory: vectors, adapters, matrices, MLPs that the host can
  // compute, experts, and tables that are only looked up. Any number of the matrices is spread
  // evenly over a pass, so that transfers never pause.
  void rank_parameters() {
    std::vector<double> claims(ranking_.size());
    for (const ServingPlan::Visit& visit : plan_.visits) {
      if (!suits_the_host(plan_, model_, visit)) continue;
      for (const ParameterId id : visit.parameters) {
        claims[id] = 2 + std::fmod(visit.stage * std::numbers::phi, 1.0);
      }
    }
    const auto claim = [&](ParameterId id) {
      if (plan_.parameters[id].is_expert) return 3.0;
      if (model_.parameters[id].shape.size() != 2) return 0.0;
      if (id >= std::ssize(model_.own())) return 0.5;
      if (!plan_.parameters[id].is_multiplied) return 4.0;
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
    const int64_t sequences = (hardware_.device.is_gpu ? 256 : 64) / allowance.step_divisor;
    plan_.sequences = std::min(job_.sequences.value_or(sequences), plan_.step_tokens);
    const int64_t tokens =
        job_.context_tokens.value_or(std::min(allowance.context_tokens, model_.max_positions));
    plan_.blocks = ceil_div(std::min(tokens, job_.cache_tokens.value_or(tokens)), kBlockTokens) +
                   plan_.cache.reserved_blocks();
    plan_.ram_blocks = has_device() ? plan_.blocks : 0;
    // All but the smallest plan keep a state for each sequence that is asked for.
    const int64_t states = job_.sequences && allowance.states > 1
                               ? plan_.sequences
                               : std::min(plan_.sequences, allowance.states);
    if (const int64_t each = plan_.cache.state_blocks; each > 0) {
      plan_.blocks += (job_.states.value_or(states) - 1) * (each + 1);
    }
    depth_ = allowance.depth;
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

  void grow_cache() {
    const auto grow = [&](int64_t& blocks, int64_t most) {
      blocks = largest_where(blocks, std::max(blocks, most), [&](int64_t count) {
        blocks = count;
        return fits();
      });
      fits();
    };
    const int64_t useful =
        std::min(kMaxCacheTokens, plan_.sequences * round_up(longest_context(), kBlockTokens));
    const int64_t states = job_.cache_tokens ? (plan_.sequences + 1) * plan_.cache.state_blocks
                                             : plan_.sequences * plan_.cache.reserved_blocks();
    grow(plan_.blocks, ceil_div(job_.cache_tokens.value_or(useful), kBlockTokens) + states);
    if (!has_device() || plan_.pool_layers < plan_.cache.layers) return;
    grow(plan_.ram_blocks, std::min(ceil_div(useful, kBlockTokens) + states,
                                    kMaxRamTierBytes / plan_.cache.block_bytes()));
  }

  int64_t workspace_bytes() const {
    const int64_t tokens = plan_.step_tokens;
    const int64_t size = size_of(job_.precision);
    int64_t peak = model_.head->workspace_bytes(plan_.sequences,
                                                std::span(model_.head->table()).first(1), method());
    for (const std::unique_ptr<const Block>& block : model_.blocks) {
      int64_t bytes = block->forward_workspace_bytes(tokens, method());
      // The input of experts, their sum and their products.
      if (as_experts(*block) != nullptr) bytes += tokens * model_.hidden * (size + 8);
      for (const SavedTensor& saved : block->saved()) {
        if (as_experts(*block) != nullptr) break;
        bytes += tokens * saved.width * size_of(saved.dtype(job_.precision));
      }
      if (const std::optional<CacheShape> shape = block->cache_shape()) {
        bytes += paged_attention_workspace_bytes(tokens, plan_.context_tokens, *shape, method());
      }
      peak = std::max(peak, bytes);
    }
    if (method().on_gpu) peak += peak / 8;
    const int64_t tables = plan_.sequences * ceil_div(plan_.context_tokens, kBlockTokens) * 4;
    const int64_t width =
        std::reduce(model_.bypass_widths.begin(), model_.bypass_widths.end(), model_.hidden);
    // Layers that borrow their cache have a second context, of the rows that need logits.
    const bool borrows = std::ranges::any_of(model_.blocks, &Block::borrows_cache);
    return peak + (tokens + plan_.sequences) * width * size + tables * (borrows ? 2 : 1) +
           context_bytes(model_, tokens + (borrows ? plan_.sequences : 0)) +
           (has_device() ? logit_bytes() : 0) + kMiB + rounding_bytes();
  }

  int64_t rounding_bytes() const {
    return model_.prequantised_format != WeightFormat::kPlain ? kRoundedBytes : 0;
  }

  int64_t logit_bytes() const { return plan_.sequences * model_.vocabulary * 4; }

  // Converting a slice to the plan's type, or packing a matrix of codes.
  int64_t loading_bytes() const {
    int64_t most = 0;
    for (ParameterId id = 0; id < std::ssize(plan_.parameters); ++id) {
      const Parameter& parameter = model_.parameters[id];
      if (plan_.parameters[id].in_panels && parameter.is_quantised()) {
        most = std::max(most, plan_.entries[plan_.parameters[id].source].bytes);
      }
      if (parameter.is_stored_as_used(job_.precision)) continue;
      most = std::max(most, 2 * plan_.entries[plan_.parameters[id].source].part_bytes);
    }
    return most + kMiB;
  }

  bool fits() {
    plan_.context_tokens =
        std::min(longest_context(), (plan_.blocks - plan_.cache.reserved_blocks()) * kBlockTokens);
    const Footprint store = footprint_of(plan_.entries, plan_.slots);
    const int64_t cache_bytes = plan_.blocks * plan_.pool_layers * plan_.cache.layer_bytes;
    if (plan_.pool_layers < plan_.cache.layers) {
      plan_.ram_blocks = job_.spills_layers ? plan_.blocks : 0;
    }
    const int threads = hardware_.host.threads;
    // The sampler's rows, and each running sequence's tokens, blocks and mask.
    const int64_t engine_bytes =
        logit_bytes() + std::min<int64_t>(threads, plan_.sequences) * model_.vocabulary * 16 +
        plan_.sequences * (plan_.context_tokens * 10 + model_.vocabulary / 8) +
        (plan_.blocks + plan_.ram_blocks) * kBlockIndexBytes + expert_bookkeeping_bytes(plan_) +
        hand_over_of(plan_, model_).bytes();
    plan_.workspace_bytes = workspace_bytes();
    plan_.process_bytes =
        budgets_.baseline_bytes + engine_bytes +
        growth_bytes(plan_.entries, 2 * std::ssize(plan_.entries), threads, method().on_gpu);
    plan_.driver_bytes = hardware_.device.reserved_bytes +
                         (method().on_gpu ? gpu_growth_bytes(model_, plan_.step_tokens) : 0);
    plan_.ram_bytes =
        plan_.process_bytes + store.ram_bytes +
        (has_device()
             ? std::max(loading_bytes(), host_share_workspace_bytes(plan_, model_, method())) +
                   plan_.ram_blocks * plan_.cache.block_bytes()
             : std::max(loading_bytes(), plan_.workspace_bytes) + cache_bytes);
    plan_.vram_bytes =
        has_device() ? plan_.driver_bytes + store.device_bytes + plan_.workspace_bytes + cache_bytes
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
  const Budgets& budgets_;
  ServingPlan plan_;
  std::vector<ParameterId> ranking_ = std::vector<ParameterId>(model_.parameters.size());
  int64_t adapter_rank_ = model_.adapter_rank();
  bool has_quantised_ = model_.has_quantised();
  int64_t vectors_ = 0;
  int64_t first_expert_ = 0;  // In the ranking.
  int64_t end_of_experts_ = 0;
  int64_t depth_ = 1;
};

}  // namespace

// Each needs a state and a block, beside the state that one starts from.
int64_t ServingPlan::most_running() const {
  const int64_t each = cache.state_blocks;
  return each == 0 ? sequences : std::min(sequences, (blocks - each) / (each + 1));
}

std::vector<Use> ServingPlan::load_uses(ParameterId id, int32_t slice) const {
  const ParameterEntries& own = parameters[id];
  std::vector<Use> uses = {{own.source, slice, Access::kConsume, Side::kHost}};
  if (entries[own.weights].home != Home::kFile) {
    uses.push_back({own.weights, 0, slice == 0 ? Access::kWrite : Access::kUpdate, Side::kHost});
  }
  return uses;
}

void ServingPlan::place_weights(const Model& model, const Hardware& hardware,
                                std::span<const Home> homes, int64_t depth) {
  std::vector<SlotSizer::Demand> demands;
  std::vector<Purpose> purposes(entries.size(), Purpose::kWeights);
  streams = false;
  for (ParameterId id = 0; id < std::ssize(parameters); ++id) {
    const Parameter& parameter = model.parameters[id];
    ParameterEntries& own = parameters[id];
    Entry& entry = entries[own.weights];
    const bool converts = homes[id] == Home::kFile && !parameter.can_stay_in_file(precision);
    entry.home = converts ? Home::kDisk : homes[id];
    own.in_panels = own.is_multiplied && parameter.has_panels(precision) &&
                    entry.home != Home::kFile && !hardware.device.is_gpu &&
                    !hardware.device.runs_references;
    entry.bytes = entry.part_bytes =
        own.in_panels ? parameter.bytes_in_panels(precision) : parameter.bytes(precision);
    streams = streams || entry.home != (hardware.shares_memory() ? Home::kRam : Home::kDevice);
    purposes[own.source] = Purpose::kFile;
    demands.push_back({load_uses(id, 0), false});
  }
  for (const Visit& visit : visits) {
    demands.push_back({visit.uses});
    if (suits_the_host(*this, model, visit)) demands.push_back({on_the_host(visit.uses)});
  }
  common_slots = SlotSizer(std::move(demands), std::move(purposes), hardware.shares_memory())
                     .size(entries, depth);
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
  ServingPlan plan = ServingPlanner(model, job, hardware, budgets).run();
  if (plan.disk_bytes > budgets.disk_bytes) {
    refuse(
        "weights that are not stored as {} need {} of scratch space, but there is {}\n  Give more "
        "--ram or --disk-size, or name another --disk.",
        model.format == WeightFormat::kPlain ? name_of(job.precision) : name_of(model.format),
        format_size(plan.disk_bytes), format_size(budgets.disk_bytes));
  }
  return plan;
}

}  // namespace headrace
