#include "train/trainer.h"

#include <ATen/ops/empty.h>

#include <cmath>

#include "base/error.h"
#include "base/random.h"
#include "base/system.h"
#include "models/loading/weights_writer.h"
#include "runtime/encoder_pass.h"

namespace headrace {

using Kind = Action::Kind;

Trainer::Trainer(const Model& model, const Plan& plan, const Resources& resources,
                 const Hyperparameters& hyperparameters, const ObjectiveOptions& objective,
                 const Origin& origin, MediaLoader load_media)
    : model_(model),
      layout_(plan.layout),
      format_(plan.layout.shape.format),
      hyperparameters_(hyperparameters),
      objective_(make_objective(objective)),
      team_(resources.team),
      runtime_(model, layout_, plan.slots, plan.workspace_bytes, resources,
               origin.source_checksums),
      media_{std::move(load_media)} {
  HEADRACE_CHECK(plan.store.remote_bytes == 0, "remote memory can only be planned for");
  for (const ParameterId id : layout_.trained_ids) {
    if (layout_.parameters[id].values > 0) records_.push_back(layout_.parameters[id].record);
  }
  if (!layout_.frozen_calls.empty()) media_.features.emplace(resources.scratch_folder);
  runtime_.load([this](ParameterId id) { return !layout_.is_trained(id); }, true);
  start_from(origin, true);
}

void Trainer::attach_records(std::span<const FileRange> records) {
  for (size_t i = 0; const FileRange& range : records) {
    const ParameterId id = layout_.trained_ids.at(i++);
    runtime_.attach_shard(id, layout_.parameters.at(id).record, range, layout_.record_offset(id));
  }
}

void Trainer::start_from(const Origin& origin, bool may_stop) {
  updates_ = origin.updates;
  if (origin.records.empty()) {
    runtime_.load(std::bind_front(&Layout::is_trained, &layout_), may_stop);
    return;
  }
  attach_records(origin.records);
  const Schedule schedule = parameter_schedule(layout_, Kind::kRestore);
  if (run(schedule, std::bind_front(&Trainer::perform, this), may_stop) < schedule.actions.size()) {
    throw Stopped();
  }
}

void Trainer::restore(const Origin& origin) {
  HEADRACE_CHECK(!pending_.save, "Trainer::restore: a save is under way");
  pending_ = {};
  discard_gradients();
  start_from(origin, false);
}

StepResult Trainer::step(const Batch& batch, double learning_rate) {
  const Dropout dropout{model_.adapters.empty() ? 0 : model_.adapters[0].dropout,
                        random_bits(~hyperparameters_.seed, updates_) + team_.all.rank()};
  const PassRunner pass = run_pass(batch, {*objective_, true, dropout, mismatched_gain(batch)});
  const Loss loss = pass.loss();
  const double norm = pass.gradient_norm();
  const bool finite = std::isfinite(norm) && std::isfinite(loss.sum);
  if (finite) {
    adamw_ = {.step = ++updates_,
              .learning_rate = learning_rate,
              .gradient_scale = hyperparameters_.clipping(norm)};
    pending_ = {.update = true, .first_update = updates_ == 1};
  } else {
    discard_gradients();
  }
  StepResult result{
      .loss = loss, .gradient_norm = norm, .tokens = tokens_in(batch), .skipped = !finite};
  for (const MicroBatch& part : pass.micro_batches()) result.own_tokens += part.tokens();
  return result;
}

Loss Trainer::evaluate(const Batch& batch) {
  return run_pass(batch, {.objective = *objective_, .mismatched_gain = mismatched_gain(batch)})
      .loss();
}

std::vector<double> Trainer::log_probabilities(const Batch& batch) {
  return run_pass(batch, {*objective_}).log_probabilities();
}

// The mismatches of a first epoch's batch are as long as it is. Later ones may be longer, and
// those that one pass has no room for are left out of the estimate.
double Trainer::mismatched_gain(const Batch& batch) {
  if (!objective_->needs().mismatches) return 0;
  int64_t room = tokens_in(batch);
  Batch mismatches;
  for (const Example& example : batch) {
    room -= std::ssize(example.mismatch->ids);
    if (room < 0 && !mismatches.empty()) break;
    mismatches.push_back(*example.mismatch);
  }
  double sum = 0;
  for (size_t i = 0; const double own : log_probabilities(mismatches)) {
    sum += own - mismatches[i++].reference;
  }
  return sum / static_cast<double>(mismatches.size());
}

PassRunner Trainer::run_pass(const Batch& batch, const PassOptions& options) {
  const bool with_backward = options.backward;
  std::unique_ptr<PassRunner> runner;
  runtime_.run_on_device("pack", [&] {
    runner = std::make_unique<PassRunner>(runtime_, layout_, batch, options, media_);
  });
  PassRunner& pass = *runner;
  const auto micro_batches = static_cast<int32_t>(pass.micro_batches().size());
  encode_new_media(pass.micro_batches());
  divide_activations(pass.micro_batches());
  run_or_stop(pass_schedule(layout_, {micro_batches, with_backward, pending_}),
              [&](const Action& action, const Buffers& buffers) {
                const bool due = action.kind == Kind::kUpdate || action.kind == Kind::kSave;
                const double start_seconds = now_seconds();
                due ? perform(action, buffers) : pass.perform(action, buffers);
                if (!runtime_.device().shares_host_memory()) return;
                busy_seconds_[phase_of(action, with_backward)] += now_seconds() - start_seconds;
              });
  pending_ = {};
  runtime_.run_on_device("results", [&] { pass.fetch_results(); });
  return std::move(pass);
}

void Trainer::encode_new_media(std::span<const MicroBatch> micro_batches) {
  for (const Encoder& encoder : model_.encoders) {
    const std::optional<int32_t> fed = layout_.fed_stage(encoder);
    if (!fed) continue;
    FeatureTable& table = media_.features.value();
    std::vector<Medium> fresh;
    std::set<int64_t> numbers;
    for (const MicroBatch& part : micro_batches) {
      std::ranges::copy_if(part.media.media[static_cast<size_t>(encoder.modality)],
                           std::back_inserter(fresh), [&](const Medium& own) {
                             return !table.has(own.number) && numbers.insert(own.number).second;
                           });
    }
    const double start_seconds = now_seconds() - runtime_.wait_seconds();
    for (const std::span<const Medium> media :
         group_media(encoder, fresh, layout_.shape.group_rows(encoder))) {
      const auto keep = [&](const Tensor& output) {
        for (int64_t first = 0; const Medium& own : media) {
          const int64_t rows = rows_in(own, model_.output_of(*fed).rows);
          table.put(own.number, output.narrow(0, std::exchange(first, first + rows), rows));
        }
      };
      EncoderPass{.encoder = encoder,
                  .calls = calls_of(encoder, layout_.frozen_calls),
                  .media = media,
                  .adapter = model_.adapters.empty() ? nullptr : model_.adapters.data(),
                  .load = &media_.load,
                  .take_output = keep,
                  .may_stop = true}
          .run(runtime_);
    }
    busy_seconds_["encode"] += now_seconds() - runtime_.wait_seconds() - start_seconds;
  }
}

// Each gets one part for each micro-batch.
void Trainer::divide_activations(std::span<const MicroBatch> micro_batches) {
  std::vector<int64_t> part_bytes(micro_batches.size());
  for (EntryId id = 0; id < std::ssize(layout_.entries); ++id) {
    if (layout_.purposes[id] != Purpose::kActivations) continue;
    std::ranges::transform(micro_batches, part_bytes.begin(), [&](const MicroBatch& part) {
      const int64_t rows =
          layout_.pooled[id] ? part.pooled_tokens() : part.rows(layout_.row_kinds[id]);
      return std::max<int64_t>(rows, 1) * layout_.row_bytes[id];
    });
    runtime_.pager().divide(id, part_bytes);
  }
}

size_t Trainer::run(const Schedule& schedule, const Body& body, bool may_stop) {
  constexpr std::array kVerbs = {"restore",       "update",  "save",    "finish gradient",
                                 "hold gradient", "export",  "gather",  "reduce",
                                 "forward",       "rebuild", "backward"};
  return runtime_.run(schedule.uses, may_stop, [&](size_t index) {
    const Action& action = schedule.actions[index];
    std::string name =
        fmt::format("{} {}", kVerbs[static_cast<size_t>(action.kind)],
                    action.is_of_call() ? model_.stage(layout_.calls[action.subject].stage).name()
                                        : model_.parameters[action.subject].label());
    const auto perform = [&body, &action](const Buffers& buffers) { body(action, buffers); };
    if (schedule.uses[index].empty() && action.kind == Kind::kExport) {
      runtime_.start(std::move(name), Side::kHost, perform);
    } else {
      runtime_.start(std::move(name), schedule.uses[index], perform);
    }
  });
}

const char* Trainer::phase_of(const Action& action, bool with_backward) const {
  if (action.kind == Kind::kUpdate || action.kind == Kind::kSave) return "update";
  if (!with_backward) return "eval";
  if (action.kind == Kind::kGather || action.kind == Kind::kReduce) return "exchange";
  if (action.is_call() && layout_.is_head(layout_.calls[action.subject].stage)) return "loss";
  return action.kind == Kind::kForward ? "forward" : "backward";
}

// A stop gives up the pass, but not the pending updates that are spread through it.
void Trainer::run_or_stop(const Schedule& schedule, const Body& body) {
  const size_t done = run(schedule, body, true);
  if (done == schedule.actions.size()) return;
  Schedule rest;
  for (size_t i = done; i < schedule.actions.size(); ++i) {
    if (schedule.actions[i].kind != Kind::kUpdate && schedule.actions[i].kind != Kind::kSave) {
      continue;
    }
    rest.actions.push_back(schedule.actions[i]);
    rest.uses.push_back(schedule.uses[i]);
  }
  run(rest, body);
  pending_ = {};
  discard_gradients();
  throw Stopped();
}

void Trainer::settle() {
  run(settle_schedule(layout_, pending_), std::bind_front(&Trainer::perform, this));
  pending_ = {};
}

void Trainer::discard_gradients() {
  for (const ParameterId id : layout_.trained_ids) {
    runtime_.pager().discard(layout_.parameters[id].gradient);
  }
}

void Trainer::begin_save(std::span<const FileRange> records) {
  HEADRACE_CHECK(!pending_.save, "Trainer::begin_save: a save is pending already");
  attach_records(records);
  pending_.save = true;
  pending_.saves_start = updates_ == 0;
}

std::optional<SliceChecksums> Trainer::poll_save() {
  if (!runtime_.pager().is_home(records_)) return std::nullopt;
  SliceChecksums checksums;
  for (const ParameterId id : layout_.trained_ids) {
    auto& all =
        checksums.emplace_back(ceil_div(model_.parameters[id].size(), layout_.slice_values));
    if (layout_.parameters[id].values == 0) continue;
    std::ranges::copy(runtime_.pager().checksums(layout_.parameters[id].record),
                      all.begin() + layout_.parameters[id].first_slice);
  }
  return checksums;
}

SliceChecksums Trainer::finish_save() {
  if (pending_.save) settle();
  runtime_.pager().flush(records_);
  return poll_save().value_or(SliceChecksums());
}

std::exception_ptr Trainer::export_weights(const std::filesystem::path& folder) {
  settle();
  std::optional<WeightsWriter> writer;
  // It waits for the end of the schedule, which the pager and the other ranks are following.
  std::exception_ptr failure;
  const auto attempt = [&](const auto& write) {
    try {
      if (team_.all.is_leader() && !failure) write();
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
  };
  attempt([&] {
    writer.emplace(folder, model_.trained(), format_.precision, !model_.adapters.empty(),
                   model_.unused_in_export());
  });
  const auto write = [&](const Action& action, const Buffers& buffers) {
    collect_weights(action.subject, buffers, [&](int64_t first, const Tensor& values) {
      attempt([&] {
        if (!writer) return;
        writer->write(std::ranges::lower_bound(layout_.trained_ids, action.subject) -
                          layout_.trained_ids.begin(),
                      first, {static_cast<const std::byte*>(values.data_ptr()), values.nbytes()});
      });
    });
  };
  run(parameter_schedule(layout_, Kind::kExport), write);
  if (writer) attempt([&] { writer->finish(); });
  return failure;
}

// The leader gets each slice in turn, with the number of its first value.
void Trainer::collect_weights(ParameterId id, const Buffers& buffers,
                              const std::function<void(int64_t, const Tensor&)>& use) const {
  for (const Shard& shard : layout_.shards_of(id)) {
    const bool is_own = shard.rank == team_.all.rank();
    if (!is_own && !team_.all.is_leader()) continue;
    for (int64_t first = 0; first < shard.values; first += layout_.slice_values) {
      const int64_t count = std::min(layout_.slice_values, shard.values - first);
      const Tensor values =
          is_own ? buffers.view(layout_.parameters[id].weights, {-1}, format_.precision)
                       .narrow(0, first, count)
                 : at::empty({count}, scalar_type(format_.precision));
      team_.all.hand_to_leader(values, shard.rank);
      use(shard.first + first, values);
    }
  }
}

// The actions on slices.

void Trainer::perform(const Action& action, const Buffers& buffers) {
  const ParameterEntries& own = layout_.parameters[action.subject];
  const auto slice_bytes = static_cast<size_t>(layout_.slice_values * size_of(format_.precision));
  const std::span<std::byte> rest = buffers[own.weights].subspan(action.part * slice_bytes);
  const std::span<std::byte> weights = rest.first(std::min(rest.size(), slice_bytes));
  const std::span<std::byte> state = buffers[own.state];
  const std::span<std::byte> record = buffers[own.record];
  if (action.kind == Kind::kSave) {
    std::fill(std::ranges::copy(state, std::ranges::copy(weights, record.begin()).out).out,
              record.end(), std::byte{0});
  } else if (action.kind == Kind::kRestore) {
    std::ranges::copy(record.first(weights.size()), weights.begin());
    std::ranges::copy(record.subspan(weights.size()), state.begin());
  } else {
    update(action, buffers, view_bytes(weights, {-1}, format_.precision, buffers.device()));
  }
}

void Trainer::update(const Action& action, const Buffers& buffers, const Tensor& weights) const {
  const ParameterEntries& own = layout_.parameters[action.subject];
  AdamWStep step = adamw_;
  if (model_.parameters[action.subject].shape.size() > 1) {
    step.weight_decay = hyperparameters_.weight_decay;
  }
  step.noise =
      random_bits(random_bits(random_bits(hyperparameters_.seed, step.step), action.subject),
                  layout_.parameters[action.subject].first_slice + action.part);
  const std::span<std::byte> state = buffers[own.state];
  if (own.starts_blank && pending_.first_update) {
    view_memory(state.data(), std::ssize(state), at::kByte, buffers.device()).zero_();
  }
  const Tensor gradient = buffers.view(own.gradient, {-1}, format_.precision)
                              .narrow(0, action.part * layout_.slice_values, weights.numel());
  adamw(step, gradient, weights,
        view_adamw_state(state, weights.numel(), format_, buffers.device()));
}

}  // namespace headrace
