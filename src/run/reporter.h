#pragma once

#include <functional>

#include "base/error.h"
#include "base/system.h"
#include "comm/group.h"

namespace headrace {

// Gets each event of a run as a JSON object, on the thread that runs it, and at least once an
// action or every tenth of a second, whichever is longer. It returns true to have the run save and
// stop, and may throw to abort it.
using EventHandler = std::function<bool(const std::string& json)>;

// Sends a run's events.
class Reporter {
 public:
  explicit Reporter(const EventHandler& on_event) : on_event_(on_event) {}

  bool is_stopping() const { return stopping_; }

  void send(const char* event, Json fields) {
    fields["event"] = event;
    is_asked_ = on_event_(to_text(fields)) || is_asked_;
    if (!is_deferring_) stopping_ = is_asked_;
    sent_seconds_ = now_seconds();
  }

  void warn(const std::string& text) { send("warning", {{"text", text}}); }
  void note(const std::string& text) { send("note", {{"text", text}}); }

  void begin(const char* phase) {
    phase_ = phase;
    narrow_to(0, 1);
    send("progress", {{"phase", phase_}, {"fraction", 0}});
  }

  // From now on, fractions are of this part of the phase.
  void narrow_to(int64_t part, int64_t parts) {
    part_ = static_cast<double>(part);
    parts_ = static_cast<double>(parts);
  }

  // Has `work` called at each report of progress from now on.
  void between_actions(std::function<void()> work) { between_actions_ = std::move(work); }

  void progress(double fraction) {
    if (between_actions_) between_actions_();
    if (now_seconds() - sent_seconds_ >= 0.1) {
      send("progress", {{"phase", phase_}, {"fraction", (part_ + fraction) / parts_}});
    }
  }

  void progress_or_stop(double fraction) {
    progress(fraction);
    if (stopping_) throw Stopped();
  }

  // Ranks must stop at the same point. So once this has been called among several, a request to
  // stop waits for its next call, which throws Stopped on all.
  void stop_if_asked(const Group& group) {
    is_deferring_ = !group.is_alone();
    for (const Json& is_asked : group.exchange("stop", is_asked_)) {
      stopping_ = stopping_ || is_asked;
    }
    if (stopping_) throw Stopped();
  }

 private:
  const EventHandler& on_event_;
  std::function<void()> between_actions_;
  const char* phase_ = "";
  double part_ = 0;
  double parts_ = 1;
  double sent_seconds_ = 0;
  bool is_asked_ = false;
  bool is_deferring_ = false;
  bool stopping_ = false;
};

}  // namespace headrace
