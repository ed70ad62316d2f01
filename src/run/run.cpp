#include "run/run.h"

#include "base/trace.h"
#include "run/loop.h"

namespace headrace {
namespace {

Json train_and_export(TaskLoader& loader, RunOptions& options, const RunFolder& folder,
                      Reporter& reporter, double start_seconds) {
  Progress progress = resume(folder, reporter, [&](const Checkpoint* checkpoint) {
    if (checkpoint != nullptr && !options.keep_checkpoints) {
      options.keep_checkpoints = checkpoint->manifest().at("keep_checkpoints").get<int64_t>();
    }
    loader.load(checkpoint);
  });
  const std::unique_ptr<Task> task = loader.make_task();
  if (folder.group().is_leader()) {
    replace_file(folder.plan(), to_text(task->facts().plan, true) + "\n");
  }
  if (options.warmup_steps >= task->facts().steps) {
    reporter.note("the run ends before its warm-up does");
  }

  Loop loop({*task, options, folder, reporter, start_seconds}, std::move(progress));
  try {
    loop.train();
    Json summary = loop.export_model();
    summary["model"] = folder.model().string();
    return folder.group().leaders("summary", summary);
  } catch (const Stopped&) {
    return {{"stopped", true}, {"saved_step", loop.save_now()}};
  }
}

}  // namespace

Json run_task(TaskLoader& loader, RunOptions& options, const RunFolder& folder,
              Reporter& reporter) {
  const double start_seconds = now_seconds();
  try {
    loader.prepare();
    if (const std::optional<Json>& result = folder.result()) {
      loader.check_finished(result->at("recipe"));
      reporter.note("this run has finished already, so nothing was trained");
      Json summary = result->at("summary");
      summary["model"] = folder.model().string();
      return summary;
    }
    std::optional<TraceFile> trace;
    if (options.trace) trace.emplace(*options.trace);
    Json summary = train_and_export(loader, options, folder, reporter, start_seconds);
    if (trace && TraceFile::has_failed()) {
      reporter.warn("the trace is incomplete, as a write to it failed");
    }
    return summary;
  } catch (const Stopped&) {
    return {{"stopped", true}};
  }
}

}  // namespace headrace
