#include "table/cached_rows.h"

#include <cstring>
#include <thread>

#include "base/sizes.h"
#include "support/basics.h"
#include "support/faulty_disk.h"

namespace headrace {
namespace {

// Cached rows of a file, beside the bytes that they should be.
struct ModelledRows {
  ModelledRows(Dice& dice, DiskFactory make_disk)
      : home{.rows = dice.between(50, 900),
             .row_bytes = dice.flip() ? dice.between(1, 70) : dice.between(500, 5000),
             .scratch_folder = folder.path(),
             .make_disk = std::move(make_disk)} {
    home.source_rows = dice.between(home.rows / 2, home.rows);
    expected = dice.bytes(home.source_rows * home.row_bytes);
    const std::string header = dice.bytes(dice.between(0, 200));
    const auto path = folder.write("rows", header + expected);
    home.source = {std::make_shared<const File>(File::open(path, File::Caching::kDirect)),
                   std::ssize(header)};
    expected.resize(home.rows * home.row_bytes);
    const int64_t least = CachedRows::least_ram_bytes(home.rows, home.row_bytes);
    cache = std::make_unique<CachedRows>(home, least + dice.between(0, std::ssize(expected) / 4),
                                         counters, [] {});
  }

  void use_some(Dice& dice) {
    std::vector<int64_t> rows(dice.between(0, 60));
    const int64_t most = dice.flip() ? home.rows - 1 : 20;
    for (int64_t& row : rows) row = dice.between(0, most);
    if (dice.flip()) cache->prefetch(rows);
    visit(rows, static_cast<RowAccess>(dice.between(0, 2)), static_cast<char>(dice.between(0, 99)));
  }

  void visit(std::span<const int64_t> rows, RowAccess access, char mark = 0) {
    std::vector<int> visits(rows.size());
    cache->visit(rows, access, [&](auto slots, auto items) {
      for (size_t i = 0; i < slots.size(); ++i) {
        ++visits[items[i]];
        char* actual = reinterpret_cast<char*>(cache->memory().get()) + slots[i] * home.row_bytes;
        char* wanted = expected.data() + rows[items[i]] * home.row_bytes;
        if (access != RowAccess::kReplace) {
          ASSERT_EQ(std::memcmp(actual, wanted, home.row_bytes), 0);
        }
        if (access == RowAccess::kRead) continue;
        const int64_t bytes = access == RowAccess::kChange ? 1 : home.row_bytes;
        for (char* row : {actual, wanted}) std::memset(row, mark, bytes);
      }
    });
    EXPECT_THAT(visits, testing::Each(1));
  }

  void check_all() {
    std::vector<int64_t> all(home.rows);
    for (int64_t row = 0; row < home.rows; ++row) all[row] = row;
    visit(all, RowAccess::kRead);
  }

  TempFolder folder;
  RowHome home;
  TableCounters counters;
  std::string expected;
  std::unique_ptr<CachedRows> cache;
};

TEST(CachedRows, ThreadsReadWhatWasLastWritten) {
  for (uint64_t seed = 0; seed < 12; ++seed) {
    Dice dice(seed);
    ModelledRows rows(dice, seed % 2 == 0 ? make_disk_backend : make_thread_backend);
    {
      const auto work = [&rows](uint64_t own_seed) {
        Dice own(own_seed);
        for (int turn = 0; turn < 15; ++turn) rows.use_some(own);
      };
      const std::jthread first(work, 100 + seed);
      const std::jthread second(work, 200 + seed);
    }
    rows.cache->flush();
    EXPECT_FALSE(rows.cache->has_unwritten_changes());
    rows.check_all();
  }
}

TEST(CachedRows, FailedAndShortTransfersLoseNoRow) {
  int failures = 0;
  for (uint64_t seed = 0; seed < 8; ++seed) {
    Dice dice(seed);
    Dice faults(seed + 50);
    std::atomic<bool> is_faulty = true;
    const auto fault = [&](DiskCall& call) -> std::optional<int64_t> {
      if (call.bytes > kDiskPageBytes && faults.flip()) call.bytes = kDiskPageBytes;
      if (!is_faulty || faults.between(0, 30) > 0) return std::nullopt;
      return call.write ? -ENOSPC : -EIO;
    };
    ModelledRows rows(dice, [&] { return std::make_unique<FaultyDisk>(fault); });
    for (int turn = 0; turn < 25; ++turn) {
      try {
        rows.use_some(dice);
      } catch (const Error&) {
        ++failures;
      }
    }
    is_faulty = false;
    rows.check_all();
  }
  EXPECT_GT(failures, 10);
}

}  // namespace
}  // namespace headrace
