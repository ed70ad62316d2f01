#include "plan/serving/speculation_plan.h"

#include <cmath>

#include "base/error.h"
#include "plan/serving/serving_forecast.h"
#include "plan/training/overheads.h"

namespace headrace {
namespace {

constexpr int64_t kUsualContext = 4096;
constexpr int64_t kDraftStepTokens = 256;
// With more, a step seldom has rows to spare.
constexpr int64_t kDraftedSequences = 8;
constexpr int64_t kLeastTokensBesideCopy = 512;
// For the bookkeeping of the blocks that a drafter's memory becomes.
constexpr int64_t kLendingMarginBytes = 6 * kMiB;

// The ratios of a probed machine may differ several times, so it errs towards cheap rows: a guess
// that is too dear would never be tried.
std::vector<double> guess_pass_seconds(const ServingPlan& plan, const Model& model,
                                       const Hardware& rates) {
  std::vector<double> seconds;
  for (int64_t rows = 1; rows <= 512; rows *= 2) {
    StepTime step = predict_step(plan, model, rates, rows, rows);
    const double computing = std::exchange(step.compute_seconds, 0);
    seconds.push_back(std::hypot(step.slowest().first, computing / 3));
  }
  return seconds;
}

// Each of an assistant's layers attends to the keys of the target's last layer of its type.
void borrow_cache(const Model& target, const CacheLayout& layout, const Model& assistant,
                  ServingPlan& plan) {
  plan.cache.groups = layout.groups;
  for (size_t stage = 0; stage < assistant.blocks.size(); ++stage) {
    const Block& own = *assistant.blocks[stage];
    const std::optional<CacheShape> shape = own.cache_shape();
    if (!shape) continue;
    const auto lender =
        std::ranges::find_if(target.blocks.rbegin(), target.blocks.rend(), [&](const auto& other) {
          return other->cache_shape() && (other->window() > 0) == (own.window() > 0);
        });
    const CacheShape theirs =
        lender != target.blocks.rend() ? (*lender)->cache_shape().value() : CacheShape();
    if (theirs.kv_heads != shape->kv_heads || theirs.head_dim != shape->head_dim ||
        (own.window() > 1 && own.window() >= (*lender)->window())) {
      refuse(
          "--draft: the assistant's {} fits no layer of the model\n  Give the one that was made "
          "for it.",
          own.name());
    }
    plan.cache.places[stage] = layout.places[target.blocks.rend() - lender - 1];
    plan.cache.places[stage].is_borrowed = true;
  }
}

// The MLPs that a copy misses least, in that order: every other one, from a sixth of the way in.
// With more than a quarter gone, too few of its guesses hold.
std::vector<int32_t> least_needed_mlps(const Model& model) {
  std::vector<int32_t> mlps;
  for (int32_t stage = model.first_text_stage(); stage < std::ssize(model.blocks); ++stage) {
    const Block& block = *model.blocks[stage];
    if (block.is_row_wise() && !block.router() && block.bypasses().empty() &&
        block.parameters().size() > 2) {
      mlps.push_back(stage);
    }
  }
  std::vector<int32_t> chosen(mlps.size() / 4);
  for (size_t i = 0; i < chosen.size(); ++i) chosen[i] = mlps[mlps.size() / 6 + 2 * i];
  return chosen;
}

class SpeculationPlanner {
 public:
  SpeculationPlanner(const Model& model, const ServingJob& job, const Drafters& drafters,
                     const Hardware& hardware, const Budgets& budgets)
      : model_(model), job_(job), drafters_(drafters), hardware_(hardware), budgets_(budgets) {}

  ServingPlan run() const {
    const Speculation wanted = drafters_.wanted.value_or(Speculation::kNgram);
    if (wanted == Speculation::kOff || job_.pool_layers || !model_.head) return plain_;
    std::optional<ServingPlan> plan;
    if (wanted != Speculation::kNgram) plan = with_wanted(wanted);
    if (!drafters_.wanted && plain_.streams && !model_.has_experts()) plan = with_copy_if_faster();
    if (!drafters_.wanted && !plan) plan = with_head_if_it_fits();
    if (!plan) plan = with_ngrams();
    plan->pass_seconds = guess_pass_seconds(*plan, model_, rates_);
    return std::move(*plan);
  }

 private:
  // A pass over streamed weights hides many rows, and so does a card's.
  ServingJob drafting_job() const {
    ServingJob job = job_;
    const int64_t resident = hardware_.device.is_gpu ? 64 : 24;
    const int64_t affordable = budgets_.ram_bytes / 64 / (model_.vocabulary * 4);
    job.draft_rows = std::clamp<int64_t>(affordable, 4, plain_.streams ? 96 : resident);
    if (plain_.cache.has_states()) job.draft_states = plain_.streams ? 8 : 4;
    return job;
  }

  bool keeps_what_matters(const ServingPlan& plan) const {
    return plan.context_tokens >= std::min(plain_.context_tokens, kUsualContext) &&
           plan.sequences >= plain_.sequences && (plain_.streams || !plan.streams) &&
           plan.most_running() >= std::min(plain_.most_running(), kDraftedSequences) &&
           plan.media_rows >= plain_.media_rows && plan.ram_bytes <= budgets_.ram_bytes;
  }

  // Absent if that does not fit, or costs too much.
  std::optional<ServingPlan> try_with(const ServingJob& job, Speculation kind,
                                      const std::shared_ptr<const DraftPlan>& draft) const {
    try {
      ServingPlan plan = plan_with(job, kind, draft);
      return keeps_what_matters(plan) ? std::optional(std::move(plan)) : std::nullopt;
    } catch (const InputError&) {
      return std::nullopt;
    }
  }

  ServingPlan plan_with(ServingJob job, Speculation kind,
                        const std::shared_ptr<const DraftPlan>& draft) const {
    const DraftPlan none;
    const DraftPlan& own = draft ? *draft : none;
    if (draft && own.model->mtp) job.state_width = model_.hidden;
    const int64_t margin = job.lent_bytes > 0 ? kLendingMarginBytes : 0;
    Hardware hardware = hardware_;
    Budgets budgets = budgets_;
    budgets.baseline_bytes += own.ram_bytes + margin;
    hardware.device.reserved_bytes += own.vram_bytes;
    ServingPlan plan = plan_serving(model_, job, hardware, budgets);
    plan.process_bytes -= own.ram_bytes + margin - job.lent_bytes;
    plan.driver_bytes -= own.vram_bytes;
    plan.speculation = kind;
    plan.draft = draft;
    if (job.lent_bytes > 0) plan.ram_bytes += job.lent_bytes - plan.lent_bytes() - margin;
    return plan;
  }

  ServingPlan with_ngrams() const {
    ServingJob job = drafting_job();
    for (const int64_t least = std::min(job.draft_rows, plain_.sequences); job.draft_rows >= least;
         job.draft_rows /= 2) {
      std::optional<ServingPlan> plan = try_with(job, Speculation::kNgram, nullptr);
      if (plan && plan->step_tokens >= plain_.step_tokens) return std::move(*plan);
    }
    ServingPlan spare = plain_;
    if (plain_.sequences > 1 && !plain_.cache.has_states()) spare.speculation = Speculation::kNgram;
    return spare;
  }

  ServingPlan with_wanted(Speculation wanted) const {
    if (model_.attended_encoder() != nullptr) {
      refuse("a model that transcribes speech takes no drafter but n-grams");
    }
    const std::shared_ptr<const DraftPlan> draft = plan_draft(wanted);
    if (!draft && wanted == Speculation::kMtp) {
      refuse(
          "--speculate mtp: the model's files have no MTP head\n  Qwen3.5's have one. For Gemma "
          "4, give its assistant as --draft.");
    }
    if (!draft) refuse("--speculate self needs the model's weights in 16 or 32 bits");
    if (wanted == Speculation::kSelf) {
      if (std::optional<ServingPlan> plan = with_copy(draft)) return std::move(*plan);
    }
    return plan_with(drafting_job(), draft->model->mtp ? Speculation::kMtp : wanted, draft);
  }

  std::optional<ServingPlan> with_head_if_it_fits() const {
    const std::shared_ptr<const DraftPlan> draft = plan_draft(Speculation::kMtp);
    return draft ? try_with(drafting_job(), Speculation::kMtp, draft) : std::nullopt;
  }

  // Most answers end long before the usual context. So where both do not fit, the copy takes the
  // cache's memory, and gives it back to those that do not.
  std::optional<ServingPlan> with_copy(const std::shared_ptr<const DraftPlan>& draft) const {
    ServingJob job = drafting_job();
    job.draft_rows = std::min<int64_t>(job.draft_rows, 48);
    std::optional<ServingPlan> plan = try_with(job, Speculation::kSelf, draft);
    if (plan || !hardware_.shares_memory() ||
        plain_.cache.groups[0].kind != CacheGroup::Kind::kFull) {
      return plan;
    }
    job.step_tokens = job_.step_tokens.value_or(std::max(kDraftStepTokens, plain_.sequences));
    job.sequences = plain_.sequences;
    CacheSize& cache = job.least_cache.emplace(plain_.pool);
    const std::vector<int32_t> mlps = least_needed_mlps(*draft->model);
    for (int64_t skipped = 0; !plan && skipped <= std::ssize(mlps); ++skipped) {
      const std::shared_ptr<const DraftPlan> own =
          plan_draft(Speculation::kSelf, draft->model, {mlps.begin(), mlps.begin() + skipped});
      job.lent_bytes = own->ram_bytes;
      for (int64_t tokens = 2048; !plan && tokens >= kLeastTokensBesideCopy; tokens /= 2) {
        cache.blocks = std::min(tokens / kBlockTokens, plain_.pool.blocks);
        plan = try_with(job, Speculation::kSelf, own);
      }
    }
    return plan;
  }

  std::optional<ServingPlan> with_copy_if_faster() const {
    if (job_.precision == DType::kF32 || model_.attended_encoder() != nullptr) return std::nullopt;
    const std::shared_ptr<const DraftPlan> draft = plan_draft(Speculation::kSelf);
    std::optional<ServingPlan> plan = draft ? with_copy(draft) : std::nullopt;
    if (!plan) return std::nullopt;
    const auto seconds = [&](const ServingPlan& own, int64_t rows) {
      const Model& model = &own == &draft->plan ? *draft->model : model_;
      return predict_step(own, model, rates_, rows, rows).slowest().first;
    };
    // A chain of ten gives about seven tokens, and n-grams alone give some too.
    const double each = (seconds(*plan, 11) + 10 * seconds(draft->plan, 1)) / 7;
    return 1.5 * each < seconds(plain_, 1) ? plan : std::nullopt;
  }

  std::shared_ptr<const DraftPlan> plan_draft(Speculation kind) const {
    const std::shared_ptr<const Model> model = drafters_.open ? drafters_.open(kind) : nullptr;
    return model ? plan_draft(kind, model, {}) : nullptr;
  }

  std::shared_ptr<const DraftPlan> plan_draft(Speculation kind,
                                              const std::shared_ptr<const Model>& model,
                                              std::vector<int32_t> skipped_stages) const {
    const bool is_assistant = model->mtp && model->mtp->reads_models_cache;
    DraftPlan draft{.model = model, .has_own_cache = kind != Speculation::kSelf && !is_assistant};
    ServingJob job = job_of_draft(*model, draft.has_own_cache);
    job.skipped_stages = std::move(skipped_stages);
    draft.plan = plan_resident(*model, job, hardware_);
    if (is_assistant) borrow_cache(model_, plain_.cache, *model, draft.plan);
    draft.plan.pass_seconds = guess_pass_seconds(draft.plan, *model, rates_);
    // The process has one of these, and the target's plan counts it.
    draft.ram_bytes =
        draft.plan.ram_bytes - growth_bytes({}, 0, hardware_.host.threads, hardware_.device.is_gpu);
    draft.vram_bytes =
        std::max<int64_t>(draft.plan.vram_bytes - hardware_.device.reserved_bytes, 0);
    return std::make_shared<const DraftPlan>(std::move(draft));
  }

  ServingJob job_of_draft(const Model& model, bool has_own_cache) const {
    const int64_t sequences = std::min(plain_.sequences, kDraftedSequences);
    ServingJob job{.precision = job_.precision,
                   .context_tokens = std::min(plain_.context_tokens, model.max_positions),
                   .step_tokens = has_own_cache ? kDraftStepTokens : 2 * kMostDraftRows,
                   .sequences = sequences,
                   .host_rows = 0,
                   .least_cache = CacheSize{0, 0, 0},
                   .has_int8_cache = job_.has_int8_cache,
                   .draft_rows = kMostDraftRows + sequences,
                   .state_width = model.mtp ? model_.hidden + model.mtp->clusters : 0};
    if (!has_own_cache) return job;
    // Of all its sequences together, beside the forks of their trees.
    const int64_t tokens =
        std::min(sequences * *job.context_tokens, kDraftedSequences * kUsualContext);
    const int64_t blocks = std::min(plain_.pool.blocks, ceil_div(tokens, kBlockTokens)) +
                           drafting_job().draft_rows / 2;
    const CacheLayout layout = CacheLayout::of(model, job_.precision);
    job.least_cache = {blocks,
                       std::min(blocks, layout.window_slots(sequences + 2, kDraftStepTokens)),
                       2 * sequences + 1};
    job.draft_states = layout.has_states() ? 8 : 0;
    return job;
  }

  const Model& model_;
  const ServingJob& job_;
  const Drafters& drafters_;
  const Hardware& hardware_;
  const Budgets& budgets_;
  const Hardware rates_ = with_usual_rates(hardware_);
  const ServingPlan plain_ = plan_serving(model_, job_, hardware_, budgets_);
};

}  // namespace

ServingPlan plan_speculation(const Model& model, const ServingJob& job, const Drafters& drafters,
                             const Hardware& hardware, const Budgets& budgets) {
  return SpeculationPlanner(model, job, drafters, hardware, budgets).run();
}

}  // namespace headrace
