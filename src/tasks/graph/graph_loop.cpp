#include "tasks/graph/graph_loop.h"

#include "base/trace.h"
#include "train/checkpoint/checkpointer.h"

namespace headrace::graph {

GraphLoop::GraphLoop(const Parts& parts, Progress progress)
    : parts_(parts),
      options_(parts.source.options),
      progress_(std::move(progress)),
      earlier_seconds_(progress_.run_seconds),
      steps_(parts.recipe.at("steps")),
      learning_rate_{options_.learning_rate, options_.decay, options_.warmup_steps, steps_},
      training_(parts.source, Split::kTrain),
      held_out_(parts.source, Split::kValid),
      metrics_(parts.folder, progress_.step - (progress_.line.is_null() ? 0 : 1), parts.reporter),
      checkpoint_reserve_(parts.folder, parts.folder.checkpoints() / "*" / "tensors.bin"),
      watch_(!parts.source.device.is_cpu()),
      saved_step_(progress_.step),
      saved_at_seconds_(now_seconds()),
      save_seconds_(0.01 + static_cast<double>(parts.plan.checkpoint_bytes) /
                               Hardware().disk.write_bytes_per_second) {
  prune_checkpoints(parts.folder.checkpoints(), options_.kept_checkpoints());
}

void GraphLoop::run() {
  if (progress_.step == 0 && held_out_.per_epoch() > 0) {
    Json scores = score_held_out();
    progress_.losses["eval_loss_before"] = scores["eval_loss"];
    scores["step"] = 0;
    parts_.reporter.send("eval", scores);
  }
  at_last_line_ = counters_now();
  if (!progress_.line.is_null()) finish_step();
  Pipeline<Batch> batches(progress_.step, steps_, std::bind_front(&Batches::make, &training_),
                          parts_.trainer.inputs());
  while (progress_.step < steps_) {
    if (parts_.reporter.is_stopping()) throw Stopped();
    if (options_.saves()) checkpoint_reserve_.hold(parts_.plan.checkpoint_bytes);
    take_step(batches);
    finish_step();
    const double unsaved_seconds = now_seconds() - saved_at_seconds_;
    // A run that has diverged must not push out its last good checkpoint.
    if (progress_.skips_in_a_row == 0 &&
        is_save_due(options_, progress_.step, saved_step_, unsaved_seconds, save_seconds_)) {
      save_now();
    }
  }
}

void GraphLoop::take_step(Pipeline<Batch>& batches) {
  parts_.reporter.begin("train");
  const int64_t step = progress_.step + 1;
  const ProcessUsage used = process_usage();
  const double start_seconds = now_seconds();
  const auto [batch, rows] = batches.next(parts_.source.device);
  const double wait_seconds = now_seconds() - start_seconds;
  trace_span(Track::kWait, "gather", start_seconds);
  const NodeStep result = parts_.trainer.train(
      *batch, rows, step,
      {.step = progress_.updates + 1, .learning_rate = learning_rate_.at(step)});
  progress_.step = step;
  progress_.updates += result.skipped ? 0 : 1;
  progress_.tokens += result.score.nodes;
  progress_.skips_in_a_row = result.skipped ? progress_.skips_in_a_row + 1 : 0;
  progress_.step_seconds += now_seconds() - at_last_line_.seconds;
  progress_.losses["loss"] = result.score.loss();
  int64_t edges = 0;
  for (const auto& hop : batch->hops) edges += hop->size()[Domain::kEdges];
  progress_.line = {
      {"step", step},
      {"grad_norm", result.gradient_norm},
      {"learning_rate", learning_rate_.at(step)},
      {"tokens", result.score.nodes},
      {"sampled_nodes", batch->nodes.numel()},
      {"sampled_edges", edges},
      {"epoch", static_cast<double>(step) / static_cast<double>(training_.per_epoch())},
      {"wait_seconds", wait_seconds},
      {"forward_seconds", result.forward_seconds},
      {"backward_seconds", result.backward_seconds},
      {"update_seconds", result.update_seconds}};
  progress_.line.update(result.score.to_json(""));
  if (result.skipped) progress_.line["skipped"] = true;
  watch(result, now_seconds() - start_seconds, wait_seconds, used);
}

void GraphLoop::finish_step() {
  const int64_t step = progress_.step;
  const int64_t every = options_.eval_every.value_or(std::max(training_.per_epoch(), steps_ / 10));
  if (held_out_.per_epoch() > 0 && (step == steps_ || step % every == 0)) {
    const double start_seconds = now_seconds();
    const Json scores = score_held_out();
    progress_.line.update(scores);
    progress_.line["eval_seconds"] = now_seconds() - start_seconds;
    progress_.losses.update(scores);
  }
  Json line = std::exchange(progress_.line, nullptr);
  const Counters before = std::exchange(at_last_line_, counters_now());
  line.update({{"seconds", at_last_line_.seconds - before.seconds},
               {"disk_read_bytes", at_last_line_.read_bytes - before.read_bytes},
               {"disk_written_bytes", at_last_line_.written_bytes - before.written_bytes},
               {"peak_ram_bytes", peak_resident_bytes()}});
  if (const int64_t bytes = parts_.device.peak_bytes(); bytes > 0) line["peak_vram_bytes"] = bytes;
  metrics_.append(line);
  line["tokens_per_second"] = static_cast<double>(progress_.tokens) / progress_.step_seconds;
  parts_.reporter.send("step", line);
  check_not_diverged(progress_, step == steps_);
}

void GraphLoop::watch(const NodeStep& result, double seconds, double wait_seconds,
                      const ProcessUsage& before) {
  const ProcessUsage used = process_usage();
  const Vitals vitals{
      .step = progress_.step,
      .steps_left = steps_ - progress_.step,
      .tokens = result.score.nodes,
      .seconds = seconds,
      .wait_seconds = wait_seconds,
      // Once the labels are learned, a loss near zero jumps by any factor, and that means nothing.
      .loss = std::max(result.score.loss(), 1.0),
      .gradient_norm = std::max(result.gradient_norm, 1.0),
      .used = {used.processor_seconds - before.processor_seconds,
               used.major_faults - before.major_faults},
      .free_bytes = volume_of(parts_.folder.path()).free_bytes + checkpoint_reserve_.held_bytes() +
                    parts_.plan.output_bytes,
      .needed_bytes =
          (options_.saves() ? parts_.plan.checkpoint_bytes : 0) + parts_.plan.output_bytes};
  for (const Alarm& alarm : watch_.check(vitals)) {
    progress_.line["warnings"].push_back({{"signal", alarm.signal}, {"text", alarm.text}});
  }
}

Json GraphLoop::score_held_out() {
  parts_.reporter.begin("eval");
  const int64_t count = held_out_.per_epoch();
  Pipeline<Batch> batches(0, count, std::bind_front(&Batches::make, &held_out_),
                          parts_.trainer.inputs());
  NodeScore total;
  for (int64_t done = 0; done < count; ++done) {
    parts_.reporter.progress(static_cast<double>(done) / static_cast<double>(count));
    if (parts_.reporter.is_stopping()) throw Stopped();
    const auto [batch, rows] = batches.next(parts_.source.device);
    total += parts_.trainer.score(*batch, rows);
  }
  return total.to_json("eval_");
}

GraphLoop::Counters GraphLoop::counters_now() const {
  return {now_seconds(), parts_.trainer.disk_read_bytes() + parts_.source.graph.read_bytes(),
          parts_.trainer.disk_written_bytes()};
}

int64_t GraphLoop::save_now() {
  if ((!options_.saves() && progress_.step < steps_) || progress_.step == saved_step_) {
    return saved_step_;
  }
  save();
  prune_checkpoints(parts_.folder.checkpoints(), options_.kept_checkpoints());
  return saved_step_;
}

std::optional<std::filesystem::path> GraphLoop::save_for_prediction() {
  if (!options_.save_every || saved_step_ == steps_) {
    save_now();
    return std::nullopt;
  }
  // A run without checkpoints was not asked for their room, and holds that of its model.
  if (!options_.saves() &&
      volume_of(parts_.folder.path()).free_bytes < parts_.plan.checkpoint_bytes + kMiB) {
    return std::nullopt;
  }
  save();
  return checkpoint_path(parts_.folder.checkpoints(), steps_);
}

void GraphLoop::save() {
  parts_.reporter.begin("save");
  checkpoint_reserve_.release();
  const double start_seconds = now_seconds();
  const std::filesystem::path path = checkpoint_path(parts_.folder.checkpoints(), progress_.step);
  progress_.run_seconds = summary()["seconds"];
  AtomicFolder folder(path);
  write_manifest(folder.path(), {{"step", progress_.step},
                                 {"recipe", parts_.recipe},
                                 {"progress", progress_},
                                 {"keep_checkpoints", options_.kept_checkpoints()},
                                 {"parts", parts_.trainer.save(folder.path())}});
  // A resume keeps the metrics up to this step, so they must be as safe as the checkpoint is.
  metrics_.flush();
  metrics_.sync();
  sync_path(parts_.folder.path());
  folder.commit();
  saved_step_ = progress_.step;
  saved_at_seconds_ = now_seconds();
  save_seconds_ = saved_at_seconds_ - start_seconds;
  const int64_t bytes = parts_.plan.checkpoint_bytes;
  parts_.reporter.send("save", {{"step", saved_step_},
                                {"path", path.string()},
                                {"bytes", bytes},
                                {"seconds", save_seconds_},
                                {"bytes_per_second", static_cast<double>(bytes) / save_seconds_}});
}

Json GraphLoop::summary() const {
  Json summary = progress_.losses;
  summary.update(
      {{"steps", steps_},
       {"skipped_steps", progress_.step - progress_.updates},
       {"tokens", progress_.tokens},
       {"tokens_per_second", static_cast<double>(progress_.tokens) / progress_.step_seconds},
       {"seconds", earlier_seconds_ + now_seconds() - parts_.start_seconds}});
  return summary;
}

}  // namespace headrace::graph
