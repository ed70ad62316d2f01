#include <cstring>
#include <numeric>
#include <set>
#include <thread>

#include "base/parallel.h"
#include "base/region.h"
#include "base/sizes.h"
#include "base/system.h"
#include "base/trace.h"
#include "base/worker.h"
#include "io/json.h"
#include "support/basics.h"

namespace headrace {
namespace {

TEST(Sizes, EverySpellingIsRead) {
  EXPECT_EQ(parse_size("512MiB"), 512 * kMiB);
  EXPECT_EQ(parse_size("1.5 GiB"), 1536 * kMiB);
  EXPECT_EQ(parse_size("8GB"), 8'000'000'000);
  EXPECT_EQ(parse_size("8g"), 8 * kGiB);
  EXPECT_EQ(parse_size("4096"), 4096);
  EXPECT_EQ(format_size(1536 * kMiB), "1.50 GiB");
}

TEST(Sizes, NonsenseIsRefused) {
  for (const char* text : {"", "GiB", "-1g", "0", "1,5g", "8 gigs", "nan", "inf", "99999p"}) {
    EXPECT_THAT([&] { parse_size(text); }, throws("is not a size")) << text;
  }
}

TEST(Permute, VisitsEveryIndexOnceInAnOrderOfTheSeed) {
  for (const int64_t count : {1, 2, 3, 64, 65, 1000}) {
    std::set<int64_t> seen;
    int64_t agreeing = 0;
    for (int64_t i = 0; i < count; ++i) {
      seen.insert(permute(i, count, 1));
      agreeing += permute(i, count, 1) == permute(i, count, 2) ? 1 : 0;
    }
    EXPECT_EQ(std::ssize(seen), count);
    EXPECT_EQ(*seen.begin(), 0);
    EXPECT_EQ(*seen.rbegin(), count - 1);
    EXPECT_LT(agreeing, 8);
  }
}

TEST(ParallelFor, RunsEachTaskOnceForConcurrentCallers) {
  for (const int threads : {1, 2, 5}) {
    set_thread_count(threads);
    const auto call_often = [] {
      for (int64_t count = 0; count < 300; ++count) {
        std::vector<int> runs(count);
        parallel_for(count, [&](int64_t task) { ++runs[task]; });
        ASSERT_THAT(runs, testing::Each(1));
      }
    };
    const std::jthread other(call_often);
    call_often();
  }
}

TEST(Workers, OneThreadFinishesAllJobsInOrder) {
  std::vector<int> order;
  {
    Workers workers(1);
    for (int i = 0; i < 100; ++i) workers.post([&order, i] { order.push_back(i); });
  }
  EXPECT_EQ(order.size(), 100);
  EXPECT_TRUE(std::ranges::is_sorted(order));
}

TEST(System, ResidentSizeCountsTouchedPages) {
  const int64_t before = resident_bytes();
  const Region region = map_host_memory(64 * kMiB);
  EXPECT_LT(resident_bytes(), before + 16 * kMiB);
  std::memset(region.get(), 1, 64 * kMiB);
  EXPECT_GT(resident_bytes(), before + 60 * kMiB);
}

TEST(Trace, OverlappingSpansWithAnyNameGiveValidJsonOnSeparateRows) {
  const TempFolder folder;
  {
    const TraceFile trace(folder.path() / "trace.json");
    const double start_seconds = now_seconds();
    trace_span(Track::kDiskRead, "quote \" and \xff", start_seconds);
    trace_span(Track::kDiskRead, "second", start_seconds);
  }
  std::set<int> rows;
  const Json trace = read_json_object(folder.path() / "trace.json");
  for (const Json& event : trace["traceEvents"]) {
    if (event["ph"] == "X") rows.insert(event["tid"].get<int>());
  }
  EXPECT_EQ(rows.size(), 2);
}

}  // namespace
}  // namespace headrace
