#pragma once

#include "infer/call_weights.h"
#include "infer/experts/expert_heat.h"
#include "infer/host_buffers.h"

namespace headrace {

// Takes rows through a mixture of experts. It runs the router, waits for the routes, and asks the
// pager for those experts alone. Neighbours that are at hand are one job. The order in which
// experts arrive changes no bit. A card and the host sum in different orders, so which of them
// computes an expert changes the result by rounding.
//
// Where experts come from disk, it also applies the next layer's router to this layer's rows, and
// reads what that foresees while this layer computes.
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

  // The first four count the times that a step used an expert.
  struct Counters {
    int64_t reads = 0;  // It came from disk.
    int64_t hits = 0;   // It was in memory.
    int64_t uploads = 0;
    int64_t on_host = 0;
    int64_t read_ahead = 0;
    int64_t foreseen = 0;  // Of those, the ones that were then used.
  };

  ExpertRunner(const Model& model, const ServingPlan& plan, Runtime& runtime,
               const CallWeights& weights, const HostBuffers& host,
               std::optional<std::filesystem::path> heat_file);

  // The pager's next group is the router's, unless that is resident, and nothing is scheduled
  // behind it.
  void run(const StageCall& router, int64_t tokens, const Step& step);
  // The call that follows.
  void merge(const StageCall& call, const Step& step);
  void end_step();

  ExpertHeat& heat() { return heat_; }
  const Counters& counters() const { return counters_; }

 private:
  struct Job {
    StageCall call;                 // Of all its experts.
    std::vector<Segment> segments;  // Counted from its first item.
    Segment items;
    Segment round;  // The items whose products are held at once, and then added in order.
    bool on_host = false;
    bool is_at_hand = false;
  };

  // An expert that was not in memory when a router's early look chose it.
  struct Foreseen {
    const StageCall* expert = nullptr;
    size_t rank = 0;  // Among that token's, by gate.
    bool is_read = false;
  };

  // What the device's actions share.
  struct OnDevice {
    std::vector<Tensor> edges;  // The stage's.
    RowMap map;
    Tensor products;
  };

  std::vector<Tensor> apply_router(const StageCall& router, const Buffers& buffers,
                                   const Step& step) const;
  void route(const StageCall& router, const StageCall* next, int64_t tokens, const Step& step);
  void order_jobs(const StageCall& router, int64_t tokens);
  void book(const Job& job, const StageCall& router);
  void take(const Job& job, int64_t tokens, const Step& step);
  void add_round(std::span<const Job> jobs);
  const StageCall* router_to_foresee(const StageCall& router, int64_t tokens) const;
  void read_ahead(const StageCall& router, int64_t tokens);
  void judge_foreseen(const StageCall& router);
  bool is_in(const StageCall& expert, Side side) const;
  bool is_in_memory(const StageCall& expert) const;

  const Model& model_;
  const ServingPlan& plan_;
  Runtime& runtime_;
  const CallWeights& weights_;
  const HostBuffers& host_;
  ExpertHeat heat_;
  const bool reads_experts_;
  // These two change only while the device is idle.
  SortedItems sorted_;
  std::vector<Job> jobs_;
  OnDevice on_device_;
  std::vector<Foreseen> foreseen_;
  std::vector<double> foresight_;  // By rank: the share that has lately been right.
  Counters counters_;
};

}  // namespace headrace
