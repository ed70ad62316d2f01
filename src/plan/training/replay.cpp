#include "plan/training/replay.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <queue>

#include "base/error.h"
#include "memory/page_table.h"
#include "plan/training/sample.h"
#include "plan/training/traffic.h"

namespace headrace {
namespace {

using Route = PageTable::Route;

// Leasing buffers and viewing them as tensors, in units of a call.
constexpr double kCallsPerTask = 2;
// A core that turns to a transfer also holds up the others, which wait for its share of a kernel.
constexpr double kDisturbance = 2;

int64_t mean_length(const DataShape& data) { return ceil_div(data.tokens, data.examples); }

int64_t typical_step_tokens(const Job& job, const StepShape& shape) {
  const DataShape& data = job.data;
  const int64_t length = mean_length(data);
  // An epoch is cut into steps that take whole examples. With mixed lengths, each falls short of
  // the limit by half an example on average.
  const int64_t limit = length == data.longest ? round_down(job.batch_tokens, length)
                                               : job.batch_tokens - data.example_tokens() / 2;
  return std::min({std::max(limit, length), data.tokens, shape.step_tokens * shape.ranks.count});
}

// The tokens of each micro-batch of such a step, on the rank that has the most.
std::vector<int64_t> typical_micro_batches(const Job& job, const StepShape& shape) {
  const int64_t step_tokens = typical_step_tokens(job, shape);
  const int64_t step_examples = std::max<int64_t>(
      std::llround(static_cast<double>(step_tokens) / static_cast<double>(mean_length(job.data))),
      1);
  const int64_t examples = ceil_div(step_examples, shape.ranks.replicas());
  const int64_t tokens = std::min(
      ceil_div(step_tokens * examples / step_examples, shape.ranks.sequence), shape.step_tokens);
  const int64_t length = ceil_div(mean_length(job.data), shape.ranks.sequence);
  const auto count = std::min<int64_t>(
      {ceil_div(examples, std::max<int64_t>(shape.micro_batch_tokens() / length, 1)),
       shape.max_micro_batches(), examples});
  std::vector<int64_t> sizes(count);
  for (int64_t i = 0; i < count; ++i) sizes[i] = tokens * (i + 1) / count - tokens * i / count;
  return sizes;
}

int64_t mean_rows(const StepShape& shape, RowKind kind, int64_t tokens) {
  return std::max<int64_t>(std::llround(shape.rows[kind].mean * static_cast<double>(tokens)), 1);
}

// The transfers of a step, and the clock.
class Timelines {
 public:
  enum Name : uint8_t { kDisk, kRemoteIn, kRemoteOut, kCount };

  struct Transfer {
    PageTable::Part* part = nullptr;
    Name channel = kDisk;
    double seconds = 0;          // For which it still needs its channel.
    double latency_seconds = 0;  // After that. The channel is free meanwhile.
  };

  double now() const { return now_; }
  double busy_seconds(Name name) const { return channels_[name].busy_seconds; }

  // For a transfer whose end is known already.
  void end_at(double seconds, PageTable::Part& part) { timers_.emplace(seconds, &part); }

  void start(const Transfer& transfer) {
    Channel& channel = channels_[transfer.channel];
    (transfer.part->route == Route::kWrite ? channel.writes : channel.reads).push_back(transfer);
    channel.busy_seconds += transfer.seconds;
  }

  // Moves the clock to the next event, or to `limit` if that is sooner. False if it stopped there.
  bool advance(PageTable& table, double limit) {
    double next = timers_.empty() ? INFINITY : timers_.top().first;
    Channel* ending = nullptr;
    for (Channel& channel : channels_) {
      if (!channel.queue().empty() && now_ + channel.queue().front().seconds < next) {
        next = now_ + channel.queue().front().seconds;
        ending = &channel;
      }
    }
    const double until = std::min(next, limit);
    HEADRACE_CHECK(std::isfinite(until), "the plan's schedule cannot advance");
    for (Channel& channel : channels_) {
      if (channel.queue().empty()) continue;
      double& left = channel.queue().front().seconds;
      left = std::max(left - (until - now_), 0.0);
    }
    now_ = until;
    if (next > limit) return false;
    if (ending != nullptr) {
      end_at(now_ + ending->queue().front().latency_seconds, *ending->queue().front().part);
      ending->queue().pop_front();
      return true;
    }
    PageTable::Part& part = *timers_.top().second;
    timers_.pop();
    table.finish(part, true);
    return true;
  }

 private:
  // Reads go before writes, as in the disk queue.
  struct Channel {
    std::deque<Transfer> reads;
    std::deque<Transfer> writes;
    double busy_seconds = 0;

    std::deque<Transfer>& queue() { return reads.empty() ? writes : reads; }
  };

  // When a part's transfer ends.
  using Timer = std::pair<double, PageTable::Part*>;
  struct IsLater {
    bool operator()(const Timer& a, const Timer& b) const { return a.first > b.first; }
  };

  double now_ = 0;
  std::array<Channel, kCount> channels_;
  std::priority_queue<Timer, std::vector<Timer>, IsLater> timers_;
};

// One of a device's streams. It works in order, so what waits holds up all that is behind it.
struct StreamClock {
  double free_at = 0;
  double busy_seconds = 0;

  // Returns when the work ends.
  double queue(double not_before, double seconds) {
    busy_seconds += seconds;
    return free_at = std::max(free_at, not_before) + seconds;
  }
};

class Replay {
 public:
  Replay(const Model& model, const Layout& layout, const Slots& slots, const Job& job,
         const Hardware& hardware)
      : model_(model),
        layout_(layout),
        job_(job),
        hardware_(hardware),
        rates_(hardware.rates(job.format.precision)),
        micro_batches_(typical_micro_batches(job, layout.shape)),
        table_(layout.entries, slots, hardware.shares_memory(),
               std::bind_front(&Replay::start_transfer, this)),
        home_ready_(layout.entries.size()) {
    for (const SlotClass& group : slots[1]) slot_ready_.resize(slot_ready_.size() + group.count);
    for (EntryId id = 0; id < std::ssize(layout.entries); ++id) {
      if (layout.purposes[id] == Purpose::kActivations) table_.reset(id, micro_batches_.size());
    }
    for (const ParameterEntries& own : layout.parameters) table_.fill(own.weights);
    for (const ParameterId id : layout.trained_ids) {
      table_.fill(layout.parameters[id].gradient);
      table_.fill(layout.parameters[id].state);
    }
  }

  Prediction run() {
    const Schedule schedule = pass_schedule(
        layout_, {static_cast<int32_t>(micro_batches_.size()), true, {.update = true}});
    table_.schedule(schedule.uses);
    for (size_t index = 0; const Action& action : schedule.actions) {
      if (layout_.shape.ranks.count > 1) exchange(action);
      if (schedule.uses[index++].empty()) continue;
      const double asked_seconds = clock_.now();
      while (table_.late_use() != nullptr) clock_.advance(table_, INFINITY);
      owed_seconds_ = std::max(owed_seconds_ - (clock_.now() - asked_seconds), 0.0);
      table_.take();
      perform(action);
      table_.release();
    }
    result_.tokens = typical_step_tokens(job_, layout_.shape);
    result_.network_seconds = network_.busy_seconds;
    result_.disk_seconds = clock_.busy_seconds(Timelines::kDisk);
    result_.link_seconds = std::max(uploads_.busy_seconds, downloads_.busy_seconds);
    result_.remote_seconds = std::max(clock_.busy_seconds(Timelines::kRemoteIn),
                                      clock_.busy_seconds(Timelines::kRemoteOut));
    // Writes that are under way at the end go on into the next step.
    result_.step_seconds = std::max({clock_.now(), compute_.free_at, result_.disk_seconds,
                                     result_.link_seconds, result_.remote_seconds});
    const double busy_seconds = hardware_.shares_memory()
                                    ? result_.compute_seconds + result_.update_seconds
                                    : compute_.busy_seconds;
    result_.wait_seconds = std::max(result_.step_seconds - busy_seconds, 0.0);
    return result_;
  }

 private:
  // Starts an action's collectives, or waits for those that it needs.
  void exchange(const Action& action) {
    const auto start = [&] {
      const Traffic traffic = traffic_of(model_, layout_, action, micro_batches_[action.part]);
      // Where the cores compute, they also copy what comes, and as much that goes.
      if (hardware_.shares_memory()) owe_for(2 * traffic.bytes);
      const double seconds = traffic.seconds(hardware_.assumed_network());
      return seconds > 0 ? network_.queue(std::max(clock_.now(), compute_.free_at), seconds) : 0;
    };
    double needed = 0;
    if (action.kind == Action::Kind::kGather) {
      gathers_.push_back(start());
    } else if (action.kind == Action::Kind::kReduce) {
      const double end = start();
      for (const ParameterId id : layout_.calls[action.subject].reduced) reductions_[id] = end;
    } else if (action.is_call()) {
      needed = start();
      if (action.part == 0 && layout_.calls[action.subject].gathered_bytes > 0) {
        needed = std::max(needed, gathers_.front());
        gathers_.pop_front();
      }
    } else if (action.kind != Action::Kind::kUpdate) {
      needed = reductions_.at(action.subject);
    }
    if (!hardware_.shares_memory()) {
      compute_.queue(needed, 0);
      return;
    }
    while (needed > clock_.now() && clock_.advance(table_, needed)) {
    }
  }

  // A device of its own takes work from a queue, while the host goes on.
  void perform(const Action& action) {
    const bool update = action.kind == Action::Kind::kUpdate;
    const bool on_host = table_.front().front().side == Side::kHost;
    const double repeats = action.is_of_call() ? layout_.calls[action.subject].repeats
                                               : layout_.parameters[action.subject].copies;
    const double seconds =
        repeats * (kCallsPerTask * rates_.call_seconds +
                   (update ? update_seconds(action, on_host) : rates_.seconds(work_of(action))));
    (update ? result_.update_seconds : result_.compute_seconds) += seconds;
    if (on_host) {
      const double end = clock_.now() + seconds + std::exchange(owed_seconds_, 0);
      while (clock_.advance(table_, end)) {
      }
      return;
    }
    double start = clock_.now();
    for (const PageTable::Booking& booking : table_.front()) {
      if (booking.follows_upload()) start = std::max(start, upload_ends_.at(booking.part));
    }
    const double end = compute_.queue(start, seconds);
    for (const PageTable::Booking& booking : table_.front()) last_compute(*booking.part) = end;
  }

  void owe_for(int64_t moved_bytes) {
    owed_seconds_ += kDisturbance * static_cast<double>(moved_bytes) /
                     hardware_.disk.core_bytes_per_second / hardware_.host.threads;
  }

  double& last_compute(const PageTable::Part& part) {
    return part.home == Home::kDevice ? home_ready_[part.entry]
                                      : slot_ready_[part.frame(Side::kDevice).slot];
  }

  double update_seconds(const Action& action, bool on_host) const {
    const int64_t left =
        layout_.parameters[action.subject].values - action.part * layout_.slice_values;
    const double bytes =
        Hardware::kUpdateBytes * static_cast<double>(std::min(left, layout_.slice_values));
    const auto value_bytes = static_cast<double>(size_of(job_.format.precision));
    return bytes /
           (on_host ? hardware_.host.bytes_per_second : rates_.values_per_second * value_bytes);
  }

  Work work_of(const Action& action) {
    if (!action.is_of_call()) return Work::sweep(3 * layout_.parameters[action.subject].values);
    const StageCall& call = layout_.calls[action.subject];
    const Ranks& ranks = layout_.shape.ranks;
    if (!action.is_call()) return Work::sweep(call.gathered_bytes);
    const bool is_pooled = ranks.splits_experts && call.kind == Call::Kind::kExperts;
    const int64_t tokens = micro_batches_[action.part] * (is_pooled ? ranks.count : 1);
    const bool forward = action.kind == Action::Kind::kForward;
    if (layout_.is_head(call.stage)) {
      const double labelled =
          static_cast<double>(job_.data.labels) / static_cast<double>(job_.data.tokens);
      const int64_t targets = std::max<int64_t>(std::llround(labelled * tokens), 1);
      if (!forward && !job_.scores_first) {
        result_.recompute_seconds += rates_.seconds(model_.head->work(
            targets, call.tiles, {.chunk_rows = layout_.shape.head_chunk_rows()}));
      }
      return model_.head->work(targets, call.tiles, head_pass(layout_, action, true));
    }
    const Block& block = *model_.blocks[call.stage];
    Rows rows = typical_rows(model_, layout_, job_, call.stage, tokens);
    if (layout_.stages[call.stage].is_fed) {
      return Work::sweep(4 * rows.tokens * model_.output_of(call.stage).width);
    }
    const int64_t chunks =
        block.is_row_wise() ? ceil_div(rows.tokens, layout_.shape.chunk_tokens) : 1;
    rows.tokens /= chunks;
    const BlockWork each = block.work_of(call, rows);
    const auto all = [&](const Work& work) { return work * static_cast<double>(chunks); };
    if (forward) return all(each.forward);
    if (action.kind == Action::Kind::kRebuild) {
      result_.recompute_seconds += rates_.seconds(all(each.forward));
      return all(each.forward);
    }
    if (!layout_.is_recomputed(call.stage)) return all(each.backward);
    result_.recompute_seconds += rates_.seconds(all(each.recompute)) * call.repeats;
    return all(each.recompute + each.backward);
  }

  int64_t bytes_of(const PageTable::Part& part) const {
    if (layout_.purposes[part.entry] == Purpose::kActivations) {
      return layout_.row_bytes[part.entry] * layout_.ranks_in(part.entry) *
             mean_rows(layout_.shape, layout_.row_kinds[part.entry], micro_batches_[part.index]);
    }
    const Entry& entry = layout_.entries[part.entry];
    return std::min(entry.part_bytes, entry.bytes - part.index * entry.part_bytes);
  }

  void start_transfer(PageTable::Part& part) {
    const Route route = part.route;
    const double repeats = transfer_weights_[part.entry];
    const int64_t bytes = std::llround(repeats * static_cast<double>(bytes_of(part)));
    const auto start = [&](Timelines::Name channel, double rate, double latency) {
      clock_.start({&part, channel, static_cast<double>(bytes) / rate, latency});
    };
    const bool write = route == Route::kWrite;
    if (route == Route::kUpload || route == Route::kDownload) {
      const double end =
          (route == Route::kUpload ? uploads_ : downloads_)
              .queue(std::max(clock_.now(), last_compute(part)),
                     repeats * rates_.call_seconds +
                         static_cast<double>(bytes) / hardware_.link.bytes_per_second);
      if (route == Route::kUpload) upload_ends_[&part] = end;
      clock_.end_at(end, part);
    } else if (layout_.remote[part.entry]) {
      start(write ? Timelines::kRemoteOut : Timelines::kRemoteIn, hardware_.remote.bytes_per_second,
            hardware_.remote.latency_seconds);
    } else {
      const Hardware::Disk& disk = hardware_.disk;
      (write ? result_.disk_write_bytes : result_.disk_read_bytes) += bytes;
      owe_for(bytes);
      start(Timelines::kDisk, write ? disk.write_bytes_per_second : disk.read_bytes_per_second,
            disk.latency_seconds);
    }
  }

  const Model& model_;
  const Layout& layout_;
  const Job& job_;
  const Hardware& hardware_;
  const Rates& rates_;
  std::vector<int64_t> micro_batches_;
  std::vector<double> transfer_weights_ = transfer_weights(layout_);
  PageTable table_;
  Timelines clock_;
  StreamClock compute_;
  StreamClock uploads_;
  StreamClock downloads_;
  StreamClock network_;
  // When they end.
  std::deque<double> gathers_;
  std::map<ParameterId, double> reductions_;
  std::map<const PageTable::Part*, double> upload_ends_;
  double owed_seconds_ = 0;  // What transfers take from the cores. Waiting pays it off too.
  // When the device's last compute ends on each of its slots, and on each entry that lives there.
  std::vector<double> slot_ready_;
  std::vector<double> home_ready_;
  Prediction result_;
};

}  // namespace

Rows typical_rows(const Model& model, const Layout& layout, const Job& job, int32_t stage,
                  int64_t tokens) {
  const StepShape& shape = layout.shape;
  const RowKind kind =
      (layout.stages[stage].is_fed ? model.output_of(stage) : model.input_of(stage)).rows;
  Rows rows{mean_rows(shape, kind, tokens), std::max<int64_t>(shape.rows[kind].longest, 1),
            shape.adapter_rank};
  if (kind == RowKind::kTokens) {
    rows.example_tokens =
        std::min({rows.example_tokens, job.data.example_tokens(), tokens * shape.ranks.sequence});
  }
  // Frozen weights cost about what they do under the narrowest adapter.
  const std::vector<ParameterId>& own = model.stage(stage).parameters();
  if (rows.adapter_rank == 0 && !own.empty() && !layout.is_trained(own[0])) rows.adapter_rank = 1;
  if (const Encoder* attended = model.attended_encoder()) {
    rows.encoder_rows = mean_rows(shape, attended->row_kind(), tokens);
    rows.seen_rows = attended->geometry.max_rows;
  }
  return rows;
}

const char* Prediction::limited_by() const {
  constexpr double kTolerableWait = 0.1;
  const bool waits = wait_seconds > kTolerableWait * step_seconds;
  const std::array<std::pair<double, const char*>, 6> busy = {{
      {waits ? 0 : compute_seconds, "compute"},
      {update_seconds, "update"},
      {link_seconds, "link"},
      {disk_seconds, "disk"},
      {remote_seconds, "remote"},
      {network_seconds, "network"},
  }};
  return std::ranges::max(busy, {}, &std::pair<double, const char*>::first).second;
}

Prediction replay_step(const Model& model, const Layout& layout, const Slots& slots, const Job& job,
                       const Hardware& hardware) {
  return Replay(model, layout, slots, job, hardware).run();
}

}  // namespace headrace
