#include "infer/service.h"

#include <c10/util/ScopeExit.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/system.h"
#include "base/trace.h"
#include "ops/open_device.h"
#include "runtime/compute_scope.h"

namespace headrace {

using std::chrono_literals::operator""ms;

Service::Signal::Signal() : descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  HEADRACE_CHECK(descriptor >= 0, "cannot make an event: {}", describe_errno(errno));
}

Service::Signal::~Signal() { close(descriptor); }

Service::Service(ServingOptions options, Guide guide,
                 const std::function<void(double)>& on_progress, std::optional<Workload> workload)
    : workload_(workload) {
  thread_ = std::thread([this, options = std::move(options), guide = std::move(guide)]() mutable {
    std::exception_ptr error;
    try {
      run(options, std::move(guide));
    } catch (...) {
      error = std::current_exception();
    }
    const std::scoped_lock lock(mutex_);
    if (!error_) error_ = error;
    eventfd_write(signal_.descriptor, 1);
    changed_.notify_all();
  });
  auto on_failure = c10::make_scope_exit([this] { stop(); });
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, 50ms, [this] { return engine_ != nullptr || error_; })) {
    const double loaded = loaded_;
    lock.unlock();
    if (on_progress) on_progress(loaded);
    lock.lock();
  }
  if (error_) std::rethrow_exception(error_);
  on_failure.release();
}

Service::~Service() { stop(); }

void Service::stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void Service::submit(std::vector<std::pair<RequestId, Request>> requests) {
  const std::scoped_lock lock(mutex_);
  if (error_) std::rethrow_exception(error_);
  for (const auto& [id, request] : requests) engine_->check(request);
  std::ranges::move(requests, std::back_inserter(submitted_));
  changed_.notify_all();
}

void Service::hold(bool holds) {
  const std::scoped_lock lock(mutex_);
  holds_ = holds;
  changed_.notify_all();
}

void Service::cancel(RequestId id) {
  const std::scoped_lock lock(mutex_);
  if (std::erase_if(submitted_, [id](const auto& own) { return own.first == id; }) > 0) return;
  cancelled_.push_back(id);
  changed_.notify_all();
}

std::vector<Output> Service::take() {
  const std::scoped_lock lock(mutex_);
  if (error_) std::rethrow_exception(error_);
  eventfd_t ignored = 0;
  eventfd_read(signal_.descriptor, &ignored);
  return std::exchange(outputs_, {});
}

std::string Service::statistics() const {
  const std::scoped_lock lock(mutex_);
  Json json = statistics_;
  json["waiting"] = json.value("waiting", int64_t{0}) + std::ssize(submitted_);
  json["peak_ram_bytes"] = peak_resident_bytes();
  return to_text(json);
}

// The engine's thread.

void Service::run(const ServingOptions& options, Guide guide) {
  const std::unique_ptr<Device> device = open_device(options.device);
  const ServedModel served = open_served_model(options);
  const Model& model = served.model;
  if (!model.head) refuse("this model embeds texts, and generates none");
  const ComputeScope compute(options.threads);
  ServingSetup setup = workload_ ? set_up_batch(options, *workload_, model, *device)
                                 : set_up_serving(options, model, *device);
  if (setup.plan.disk_bytes > 0) create_directories(setup.scratch_folder);
  std::optional<TraceFile> trace;
  if (options.trace) trace.emplace(*options.trace);
  Budget ram("RAM", setup.budgets.ram_bytes, setup.budgets.baseline_bytes);
  Budget vram("VRAM", setup.budgets.vram_bytes, device->reserved_bytes());
  const auto on_action = [this](double done) {
    const std::scoped_lock lock(mutex_);
    // A step of a batch may take minutes.
    if (stopping_ && (engine_ == nullptr || workload_)) fail("the work was given up");
    loaded_ = done;
    return false;
  };
  Engine engine(
      model, setup.plan, {*device, ram, vram, setup.scratch_folder, on_action, options.make_disk},
      {setup.sites, served.identity, options.always_loads, options.shared_tier, served.heat_file},
      std::move(guide), options.draft_hooks);
  if (options.takes_fingerprint) setup.json["fingerprints"] = engine.fingerprints();
  plan_json_ = to_text(setup.json);
  try {
    serve(engine, options.writes_through);
  } catch (...) {
    // Before the engine goes, as submit() refers to it.
    const std::scoped_lock lock(mutex_);
    error_ = std::current_exception();
  }
}

void Service::serve(Engine& engine, bool writes_through) {
  constexpr double kHeatSavingSeconds = 60;
  double saved_seconds = now_seconds();
  std::vector<Output> outputs;
  for (bool goes_on = true; goes_on;) {
    if (engine.has_requests()) outputs = engine.step();
    while (writes_through && !outputs.empty() && engine.write_behind(true)) {
    }
    bool has_chores = !engine.has_requests() && engine.write_behind(false);
    has_chores |= !engine.has_requests() && engine.expert_heat().warm_up();
    if (!engine.has_requests() && now_seconds() > saved_seconds + kHeatSavingSeconds) {
      engine.expert_heat().save();
      saved_seconds = now_seconds();
    }
    Json statistics = engine.statistics();
    {
      const std::scoped_lock lock(mutex_);
      if (std::exchange(engine_, &engine) == nullptr) changed_.notify_all();
      statistics_.swap(statistics);
      if (!outputs.empty()) eventfd_write(signal_.descriptor, 1);
      std::ranges::move(std::exchange(outputs, {}), std::back_inserter(outputs_));
    }
    goes_on = take_orders(engine, has_chores);
  }
  engine.expert_heat().save();
  while (engine.write_behind(true)) {
  }
}

bool Service::take_orders(Engine& engine, bool has_chores) {
  std::unique_lock lock(mutex_);
  const auto has_orders = [this] {
    return stopping_ || (!submitted_.empty() && !holds_) || !cancelled_.empty();
  };
  if (has_chores) {
    changed_.wait_for(lock, 1ms, has_orders);
  } else if (!engine.has_requests()) {
    // A tier's trouble may end meanwhile, and the statistics must then say so.
    changed_.wait_for(lock, 500ms, has_orders);
  }
  std::vector<std::pair<RequestId, Request>> submitted;
  if (!holds_) submitted.swap(submitted_);
  const std::vector<RequestId> cancelled = std::exchange(cancelled_, {});
  const bool goes_on = !stopping_;
  statistics_["waiting"] = statistics_["waiting"].get<int64_t>() + std::ssize(submitted);
  lock.unlock();
  for (auto& [id, request] : submitted) engine.add(id, std::move(request));
  for (const RequestId id : cancelled) engine.cancel(id);
  return goes_on;
}

}  // namespace headrace
