#pragma once

#include "plan/training/layout.h"

// The order of all work. The planner sizes the slots from it and replays it, the pager reads ahead
// along it, and the trainer executes it.
namespace headrace {

struct Action {
  enum class Kind : uint8_t {
    // The subject is a parameter, and the part a slice of it.
    kRestore,
    kUpdate,
    kSave,
    // The subject is a parameter.
    kFinishGradient,
    kHoldGradient,  // Among ranks: keeps what one stage gave, until the others have given theirs.
    kExport,
    // The subject is a call. They start collectives, which go on behind later actions.
    kGather,
    kReduce,
    // The subject is a call, and the part a micro-batch.
    kForward,
    kRebuild,
    kBackward,
  };

  Kind kind = Kind::kRestore;
  int32_t subject = 0;
  int32_t part = 0;

  bool is_call() const { return kind >= Kind::kForward; }
  bool is_of_call() const { return kind >= Kind::kGather; }
};

struct Schedule {
  std::vector<Action> actions;
  std::vector<std::vector<Use>> uses;  // Of each action. Among ranks, some have none.
};

// What is still owed to the last step.
struct PendingUpdates {
  bool update = false;
  bool first_update = false;
  bool save = false;         // Of the state after that update.
  bool saves_start = false;  // No update has been made, so some state is still blank.
};

struct Pass {
  int32_t micro_batches = 1;
  bool backward = false;
  PendingUpdates pending;
};

// Layer-major: every micro-batch passes through a call before the next one is fetched. Each
// parameter is updated shortly before its first use. Among ranks, a call is gathered during the
// one before it, and reduced during the one after.
Schedule pass_schedule(const Layout& layout, const Pass& pass);

// The room for a call's gathered weights, and the next one's.
int64_t gather_buffer_bytes(const Layout& layout);

// The pending updates alone.
Schedule settle_schedule(const Layout& layout, const PendingUpdates& pending);

// One kind of action for every trained parameter: kRestore or kExport.
Schedule parameter_schedule(const Layout& layout, Action::Kind kind);

// What an action of the head is to do. A whole head runs backward within its forward action.
HeadPass head_pass(const Layout& layout, const Action& action, bool backward);

}  // namespace headrace
