#pragma once

#include "infer/host_buffers.h"
#include "ops/linear/typed_product.h"
#include "runtime/runtime.h"

namespace headrace {

// Takes rows through a mixture of experts. It runs the router, waits for the routes, and asks the
// pager for those experts alone. It tells the pager how hot each expert is, which makes the slots
// a cache. The order in which experts arrive changes no bit. A card and the host sum in different
// orders, so which of them computes an expert changes the result by rounding.
//
// For the thread that runs the steps. All that it is given must outlive the step.
class ExpertRunner {
 public:
  struct Step {
    const Tensor& hidden;  // For the device's actions alone. It is updated in place.
    std::function<void(const StageCall&, const Buffers&, Activations, const Tensor& output)>
        forward;
    // Called once the layer's last expert is scheduled, so that the pager can read on.
    std::function<void()> schedule_more;
  };

  // Each counts the times that a step used an expert.
  struct Counters {
    int64_t reads = 0;  // It came from disk.
    int64_t hits = 0;   // It was in memory.
    int64_t uploads = 0;
    int64_t on_host = 0;
  };

  ExpertRunner(const Model& model, const ServingPlan& plan, Runtime& runtime,
               const HostBuffers& host);

  // The pager's next group is the router's, and nothing is scheduled behind it.
  void run(const StageCall& router, int64_t tokens, const Step& step);
  // The call that follows.
  void merge(const StageCall& call, const Step& step);
  // A step's routes count only from its end. Otherwise the layers that it has passed would look
  // hotter than those ahead, and a scan would give up just what it needs next.
  void end_step();

  const Counters& counters() const { return counters_; }

 private:
  struct Turn {
    const StageCall* expert = nullptr;
    Segment items;
    Segment round;  // The items whose products are held at once, and then added in order.
    bool on_host = false;
    std::vector<Use> uses;
  };

  // What the device's actions share.
  struct OnDevice {
    std::vector<Tensor> edges;  // The stage's.
    RowMap map;
    Tensor products;
  };

  void route(const StageCall& router, int64_t tokens, const Step& step);
  std::vector<Turn> order_turns(const StageCall& router, int64_t tokens) const;
  void book(const Turn& turn);
  void take(const Turn& turn, int64_t tokens, const Step& step);
  void add_round(std::span<const Turn> turns);
  bool is_in(const StageCall& expert, Side side) const;
  bool is_in_memory(const StageCall& expert) const;

  const Model& model_;
  const ServingPlan& plan_;
  Runtime& runtime_;
  const HostBuffers& host_;
  SortedItems sorted_;  // Changed only while the device is idle.
  OnDevice on_device_;
  // By an expert's first parameter: the logarithm of its uses, of which later ones weigh more.
  std::vector<double> heats_;
  double clock_ = 32;  // Far above the heat of 0 that what was never used has.
  double heat_worth_uploading_ = 0;
  std::vector<std::pair<const StageCall*, double>>
      used_;  // In this step, by this share of its tokens.
  Counters counters_;
};

}  // namespace headrace
