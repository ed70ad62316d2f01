#pragma once

#include <array>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "memory/entry.h"

// What a stage declares, so that planners and runners need not know what it is.
namespace headrace {

// An index into Model::parameters.
using ParameterId = int32_t;
inline constexpr ParameterId kNoParameter = -1;

// A table of the vocabulary's size is several parameters, each of about the size of a layer's
// largest matrix, so that it need never be in memory whole.
struct Tile {
  ParameterId id = kNoParameter;
  int64_t first_id = 0;  // The token of its first row.
  int64_t rows = 0;
};
using Tiles = std::vector<Tile>;

// What a row of an activation stands for.
enum class RowKind : uint8_t { kTokens, kPatches, kImageTokens, kFrames, kAudioTokens };
inline constexpr size_t kRowKindCount = 5;

template <class T>
struct ByRowKind : std::array<T, kRowKindCount> {
  T& operator[](RowKind kind) { return this->at(static_cast<size_t>(kind)); }
  const T& operator[](RowKind kind) const { return this->at(static_cast<size_t>(kind)); }
};

inline constexpr std::array kAllRowKinds = {RowKind::kTokens, RowKind::kPatches,
                                            RowKind::kImageTokens, RowKind::kFrames,
                                            RowKind::kAudioTokens};

// The form of an activation that passes between stages.
struct RowForm {
  RowKind rows = RowKind::kTokens;
  int64_t width = 0;

  bool operator==(const RowForm&) const = default;
};

// An activation with the rows of a stage's input, that passes from one call of a stage to another.
struct Edge {
  enum class Life : uint8_t {
    kSaved,    // From the forward pass to the backward pass, which can compute it again.
    kKept,     // The same, but it cannot.
    kPassing,  // Within one pass over the stage. Stages that name it alike share its room.
  };
  // Where ranks split experts, a pooled edge has the rows of every rank.
  enum class Pooling : uint8_t {
    kNone,
    kLocal,   // Each rank's experts fill and read their own part.
    kSpread,  // A row's rank writes it, and all read it.
    kSummed,  // All add to it, and the row's rank reads the sum.
  };

  std::string name;
  int64_t width = 0;
  bool always_fp32 = false;
  Life life = Life::kSaved;
  Pooling pooling = Pooling::kNone;

  DType dtype(DType precision) const { return always_fp32 ? DType::kF32 : precision; }
};

// The first edges of a stage that has a router, in this order.
enum MixtureEdge : uint8_t { kExpertInput, kRoutes, kExpertSum, kMixtureEdges };

// What a call does with an activation. Whoever schedules it finds out which use is the last.
struct EdgeUse {
  // The hidden vectors that the stage is given, those that it yields, and their gradient.
  static constexpr int32_t kInput = -1;
  static constexpr int32_t kOutput = -2;
  static constexpr int32_t kGradient = -3;

  int32_t edge = 0;  // One of those, or an index into Stage::edges().
  Access access = Access::kRead;
  bool is_optional = false;  // The call can do without, if nothing reads what it would write.
};

// An index into Model::bypasses. A bypass is an activation that one block hands to some later
// ones, past those between.
using BypassId = int32_t;

struct BypassUse {
  BypassId id = 0;
  bool writes = false;
};

// How a caller wants stages cut into calls.
struct Split {
  bool whole_head = false;  // The head takes all its tiles at once.
  bool single_experts = false;
  bool pools_rows = false;   // Ranks split experts.
  int32_t first_expert = 0;  // Others are left out.
  int32_t end_expert = INT32_MAX;
};

// A stage runs as one or more calls, in order, and backward in reverse. Only one call's parameters
// need be in memory at a time.
struct Call {
  // A mixture of experts is its router, its experts, and their merge.
  enum class Kind : uint8_t { kWhole, kRoute, kExperts, kMerge };

  Kind kind = Kind::kWhole;
  std::vector<ParameterId> parameters;  // With those of its tiles.
  Tiles tiles;
  int32_t first_expert = 0;
  int32_t end_expert = 0;
  std::vector<EdgeUse> forward;
  std::vector<EdgeUse> backward;
};

}  // namespace headrace
