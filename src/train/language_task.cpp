#include "train/language_task.h"

#include "base/checksum.h"
#include "ops/kernel_choice.h"

namespace headrace {
namespace {

TaskFacts facts_of(const LanguageTask::Parts& parts) {
  const Scenario& scenario = parts.forecast.scenario;
  const Model& model = parts.model;
  const int64_t side_bytes = total_bytes(parts.side_files);
  TaskFacts facts{
      .recipe = parts.recipe,
      .plan = parts.forecast.json,
      .summary = {{"batch_tokens", scenario.job.batch_tokens}},
      .unit = "tokens",
      .steps = parts.recipe.at("steps"),
      .held_out = to_hex(parts.eval_data.fingerprint()),
      .checkpoint_bytes = record_offsets(model, parts.options.format).back(),
      .side_bytes = side_bytes + total_bytes(model.unused_in_checkpoint()),
      .export_bytes = count_values(model.trained()) * size_of(parts.options.format.precision) +
                      side_bytes + total_bytes(model.unused_in_export()),
      .disk_bytes_per_second = scenario.hardware.disk.write_bytes_per_second};
  if (parts.eval_data.groups() > 0 || parts.forecast.sampling) {
    facts.eval_every = parts.options.eval_every.value_or(facts.steps);
  }
  return facts;
}

}  // namespace

LanguageTask::LanguageTask(const Parts& parts)
    : Task(facts_of(parts)),
      parts_(parts),
      arithmetic_({{"micro_batch_tokens", trainer_.layout().shape.chunk_tokens},
                   {"device", device().name()},
                   {"kernels", name_of(kernels_in_use())},
                   {"ranks", group().size()},
                   {"threads", parts.forecast.scenario.hardware.host.threads}}) {
  if (parts.options.rounds) fallback_.emplace(trainer_, parts.model, parts.folder.path());
}

StepOutcome LanguageTask::step(int64_t /*number*/, int64_t /*updates*/, int64_t examples,
                               double learning_rate) {
  BatchCursor cursor = cursor_at(examples);
  const StepResult result = trainer_.step(cursor.read_next(), learning_rate);
  Json metrics = trainer_.objective().metrics(result.loss);
  metrics.update({{"labels", result.loss.labels},
                  {"epoch", cursor.epochs()},
                  {"peak_disk_bytes", trainer_.runtime().scratch_bytes()}});
  return {.loss = result.loss.mean(),
          .gradient_norm = result.gradient_norm,
          .skipped = result.skipped,
          .items = result.tokens,
          .own_items = result.own_tokens,
          .examples = cursor.taken(),
          .metrics = std::move(metrics),
          .scratch = trainer_.runtime().take_scratch_times()};
}

Json LanguageTask::evaluate() {
  Json scores = Json::object();
  if (parts_.eval_data.groups() == 0) return scores;
  parts_.reporter.begin("eval");
  Loss total;
  BatchCursor cursor(parts_.eval_data, batch_tokens(), std::nullopt);
  while (cursor.epochs() < 1) {
    parts_.reporter.stop_if_asked(group());
    total += trainer_.evaluate(cursor.read_next());
  }
  const Json metrics = trainer_.objective().metrics(total);
  for (const auto& [name, value] : metrics.items()) scores["eval_" + name] = value;
  scores["eval_loss"] = total.mean();
  return scores;
}

void LanguageTask::show_samples(int64_t step, bool may_stop) {
  if (!parts_.forecast.sampling) return;
  parts_.reporter.begin("sample");
  trainer_.settle();
  ModelRuntime& weights = trainer_.runtime();
  const double start_seconds = now_seconds() - weights.wait_seconds();
  const ServingPlan plan =
      plan_on_trained_weights(parts_.model, trainer_.layout(), *parts_.forecast.sampling,
                              parts_.forecast.scenario.hardware);
  const SamplePrompts& samples = parts_.options.samples;
  samples.on_answers(step, samples.answer(weights, plan, parts_.reporter, may_stop));
  sample_seconds_ += now_seconds() - weights.wait_seconds() - start_seconds;
}

Json LanguageTask::totals() {
  const Pager::Counters moved = trainer_.runtime().pager().counters();
  Json totals = {{"wait_seconds", trainer_.runtime().wait_seconds()},
                 {"disk_read_bytes", moved.disk_read_bytes},
                 {"disk_written_bytes", moved.disk_write_bytes}};
  for (const auto& [phase, seconds] : trainer_.busy_seconds()) totals[phase + "_seconds"] = seconds;
  if (parts_.forecast.sampling) totals["sample_seconds"] = sample_seconds_;
  return totals;
}

// Each rank writes its own slices into the one file.
void LanguageTask::begin_save(const std::filesystem::path& folder) {
  std::vector<FileRange> records;
  group().leader_first("records", [&] {
    records = (group().is_leader() ? create_records : join_records)(folder, parts_.model,
                                                                    parts_.options.format);
  });
  tensors_ = records.front().file;
  checksums_.reset();
  trainer_.begin_save(records);
}

bool LanguageTask::poll_save() { return (checksums_ = trainer_.poll_save()).has_value(); }

DiskTimes LanguageTask::finish_save() {
  SliceChecksums& own = checksums_ ? *checksums_ : checksums_.emplace(trainer_.finish_save());
  if (!group().is_leader()) tensors_->sync();
  for (const Json& theirs : group().exchange("checksums", own)) {
    for (size_t id = 0; id < own.size(); ++id) {
      for (size_t slice = 0; slice < own[id].size(); ++slice) {
        own[id][slice] |= theirs.at(id).at(slice).get<uint64_t>();
      }
    }
  }
  return trainer_.runtime().take_times(*std::exchange(tensors_, nullptr));
}

Json LanguageTask::describe_save(const std::filesystem::path& folder) const {
  Json keys = describe_records(folder, parts_.model, parts_.options.format, checksums_.value(),
                               parts_.side_files);
  keys["arithmetic"] = arithmetic_;
  if (parts_.model.exports_frozen_model()) {
    if (frozen_.is_null()) frozen_ = describe_frozen(parts_.model);
    keys[kFrozenKey] = frozen_;
  }
  return keys;
}

std::exception_ptr LanguageTask::export_model(const std::filesystem::path& folder,
                                              Json& /*summary*/) {
  std::exception_ptr failure = trainer_.export_weights(folder);
  try {
    if (!failure && group().is_leader()) write_side_files(folder, parts_.side_files);
  } catch (const std::exception&) {
    return std::current_exception();
  }
  return failure;
}

}  // namespace headrace
