#pragma once

#include <thread>

#include "infer/batch/batch_sizing.h"
#include "infer/engine.h"

namespace headrace {

// An engine on a thread of its own. Thread-safe.
//
// If a step fails, take() throws its error from then on, and so does submit().
class Service {
 public:
  // Returns once the model is loaded. Until then it calls `on_progress` often, on this thread; if
  // that throws, the load is given up. Throws InputError for a bad model, option or budget. With a
  // `workload`, it is sized for that batch.
  Service(ServingOptions options, Guide guide, const std::function<void(double)>& on_progress,
          std::optional<Workload> workload = std::nullopt);
  // Ends the step that is running, drops all requests, and writes out what the cache still owes.
  // A batch's step is given up instead.
  ~Service();
  Service(const Service&) = delete;
  Service& operator=(const Service&) = delete;

  const std::string& plan_json() const { return plan_json_; }

  // All or none. Throws InputError for a request that cannot be served.
  void submit(std::vector<std::pair<RequestId, Request>> requests);
  // While it holds, what is submitted does not reach the engine, and then arrives as one.
  void hold(bool holds);
  // An output that is on its way may still follow.
  void cancel(RequestId id);

  // Readable while take() has something to return or to throw.
  int descriptor() const { return signal_.descriptor; }
  std::vector<Output> take();

  // As of the last step, in JSON.
  std::string statistics() const;

 private:
  struct Signal {
    Signal();
    ~Signal();
    Signal(const Signal&) = delete;
    Signal& operator=(const Signal&) = delete;

    int descriptor;
  };

  void run(const ServingOptions& options, Guide guide);
  void serve(Engine& engine, bool writes_through);
  bool take_orders(Engine& engine, bool has_chores);
  void stop();

  Signal signal_;
  const std::optional<Workload> workload_;
  std::string plan_json_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  double loaded_ = 0;
  const Engine* engine_ = nullptr;  // While it serves.
  bool stopping_ = false;
  bool holds_ = false;
  std::exception_ptr error_;
  std::vector<std::pair<RequestId, Request>> submitted_;
  std::vector<RequestId> cancelled_;
  std::vector<Output> outputs_;
  Json statistics_;
  std::thread thread_;
};

}  // namespace headrace
