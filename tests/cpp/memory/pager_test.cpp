#include "memory/pager.h"

#include <cerrno>
#include <cstring>
#include <latch>
#include <thread>

#include "base/sizes.h"
#include "device/simulated_device.h"
#include "support/basics.h"
#include "support/faulty_disk.h"

namespace headrace {
namespace {

using Groups = std::vector<std::vector<Use>>;

constexpr int64_t kSlotBytes = 4 * kDiskPageBytes;

Slots slots_of(int64_t host, int64_t device) {
  return {{{{kSlotBytes, host}}, {{kSlotBytes, device}}}};
}

struct Rig {
  Rig(std::vector<Entry> entries, const Slots& slots, Device& device,
      std::unique_ptr<DiskBackend> backend = make_disk_backend())
      : store(std::move(entries), slots, device, ram, vram, folder.path()),
        disk(std::move(backend)),
        pager(store, device, disk) {}

  // Takes every group in turn, and touches nothing.
  void run(const Groups& groups) {
    pager.schedule(groups);
    for (size_t i = 0; i < groups.size(); ++i) pager.next();
  }

  TempFolder folder;
  Budget ram{"RAM", kGiB};
  Budget vram{"VRAM", kGiB};
  Store store;
  DiskQueue disk;
  Pager pager;
};

// One entry on disk with this many parts of a slot's size.
std::vector<Entry> on_disk(int32_t parts) {
  return {{"layers", Home::kDisk, parts * kSlotBytes, kSlotBytes, parts}};
}

Groups scan(int32_t parts, Access access) {
  Groups groups;
  for (int32_t part = 0; part < parts; ++part) groups.push_back({{0, part, access}});
  return groups;
}

// Random entries and uses, with a plain copy of what every part must hold.
class RandomJob {
 public:
  RandomJob(uint64_t seed, bool with_device) : dice_(seed) {
    const std::string source = dice_.bytes(8 * kSlotBytes);
    const auto file = std::make_shared<const File>(
        File::open(folder_.write("source", source), File::Caching::kDirect));
    for (EntryId id = 0; id < 8; ++id) {
      Entry entry{.name = fmt::format("entry {}", id),
                  .home = static_cast<Home>(dice_.between(with_device ? 0 : 1, 3)),
                  .part_bytes = dice_.between(1, 3 * kDiskPageBytes),
                  .max_parts = static_cast<int32_t>(dice_.between(1, 3))};
      entry.bytes = entry.part_bytes * entry.max_parts;
      if (entry.home == Home::kFile) ranges[id] = {file, dice_.between(0, kSlotBytes)};
      for (int32_t part = 0; part < entry.max_parts && entry.home == Home::kFile; ++part) {
        contents_[{id, part}] =
            source.substr(ranges[id].offset + part * entry.part_bytes, entry.part_bytes);
      }
      entries.push_back(entry);
    }
  }

  // Appends a group. Its uses are to find `before` and leave `after`, where those are not empty.
  void add_group() {
    std::vector<Use>& group = groups.emplace_back();
    for (int64_t count = dice_.between(1, kMaxGroup); count > 0; --count) {
      Use use{.entry = static_cast<EntryId>(dice_.between(0, 7)),
              .side = dice_.flip() ? Side::kHost : Side::kDevice};
      if (std::ranges::count(group, use.entry, &Use::entry) > 0) continue;
      const Entry& entry = entries[use.entry];
      use.part = static_cast<int32_t>(dice_.between(0, entry.max_parts - 1));
      std::string& held = contents_[{use.entry, use.part}];
      const bool fixed = entry.home == Home::kFile;
      use.access =
          held.empty() ? Access::kWrite : static_cast<Access>(dice_.between(0, fixed ? 1 : 3));
      const bool changes = use.access == Access::kWrite || use.access == Access::kUpdate;
      before.push_back(use.access == Access::kWrite ? "" : held);
      after.push_back(changes ? dice_.bytes(entry.part_bytes) : "");
      if (changes || (use.access == Access::kConsume && !fixed)) held = after.back();
      group.push_back(use);
    }
  }

  static constexpr int64_t kMaxGroup = 3;

  std::vector<Entry> entries;
  std::map<EntryId, FileRange> ranges;
  Groups groups;
  std::vector<std::string> before;
  std::vector<std::string> after;

 private:
  Dice dice_;
  TempFolder folder_;
  std::map<std::pair<EntryId, int32_t>, std::string> contents_;
};

// On the simulated device, compute is queued and runs after its lease has ended. It counts as wrong
// until it has run.
int count_wrong_uses(uint64_t seed, bool simulate, SimulatedDevice::Options options = {}) {
  RandomJob job(seed, simulate);
  for (int i = 0; i < 120; ++i) job.add_group();
  const auto cpu = make_cpu_device();
  options.seed = seed;
  SimulatedDevice simulated(options);
  Dice dice(~seed);
  const Slots slots = slots_of(RandomJob::kMaxGroup + dice.between(0, 1) * dice.between(0, 8),
                               RandomJob::kMaxGroup + dice.between(0, 1) * dice.between(0, 8));
  std::atomic<int> wrong = static_cast<int>(job.before.size());
  Rig rig(job.entries, slots, simulate ? simulated : *cpu);
  for (const auto& [id, range] : job.ranges) rig.pager.attach(id, range);
  size_t scheduled = 0;
  size_t position = 0;
  for (size_t taken = 0; taken < job.groups.size(); ++taken) {
    if (scheduled == taken || dice.between(0, 9) == 0) {
      const size_t count = std::min<size_t>(dice.between(1, 20), job.groups.size() - scheduled);
      rig.pager.schedule(std::span(job.groups).subspan(scheduled, count));
      scheduled += count;
    }
    const Lease lease = rig.pager.next();
    for (size_t i = 0; i < job.groups[taken].size(); ++i, ++position) {
      const auto compute = [&job, &wrong, position, data = lease[i].data()] {
        wrong -= std::memcmp(data, job.before[position].data(), job.before[position].size()) == 0
                     ? 1
                     : 0;
        std::memcpy(data, job.after[position].data(), job.after[position].size());
      };
      const bool queued = simulate && job.groups[taken][i].side == Side::kDevice;
      (queued ? simulated : *cpu).launch("compute", compute);
    }
  }
  simulated.drain();
  const int count = wrong;
  // Even a broken device must be idle before its memory goes. Its copies do wait for compute.
  std::latch idle(1);
  simulated.launch("end", [&] { idle.count_down(); });
  idle.wait();
  return count;
}

TEST(Pager, EveryUseSeesTheLatestContentsOnTheCpu) {
  for (uint64_t seed = 0; seed < 40; ++seed) EXPECT_EQ(count_wrong_uses(seed, false), 0) << seed;
}

TEST(Pager, EveryUseSeesTheLatestContentsOnTheSimulatedDevice) {
  for (uint64_t seed = 0; seed < 80; ++seed) EXPECT_EQ(count_wrong_uses(seed, true), 0) << seed;
}

// There are six: each stream waits for events, and the host for those of each stream. A broken
// device races by design, so it runs in a child process, which may go wrong in any way.
TEST(PagerDeathTest, ThatTestFailsIfAnyOneWaitIsLeftOut) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto try_seeds = [](const SimulatedDevice::Options& options) {
    for (uint64_t seed = 0; seed < 80; ++seed) {
      try {
        if (count_wrong_uses(seed, true, options) > 0) std::_Exit(1);
      } catch (const DiskError&) {
        std::_Exit(1);  // What was torn on its way to disk fails its checksum.
      }
    }
  };
  for (const Lane lane : {Lane::kCompute, Lane::kUpload, Lane::kDownload}) {
    EXPECT_DEATH(try_seeds({.heedless = lane}), "") << static_cast<int>(lane);
    EXPECT_DEATH(try_seeds({.unheeded = lane}), "") << static_cast<int>(lane);
  }
}

TEST(Pager, ALeaseDoesNotWaitForItsUpload) {
  SimulatedDevice device({});
  Rig rig({{"weights", Home::kRam, kSlotBytes, kSlotBytes},
           {"other", Home::kRam, kSlotBytes, kSlotBytes}},
          slots_of(0, 1), device);
  rig.run({{{0, 0, Access::kWrite, Side::kHost}, {1, 0, Access::kWrite, Side::kHost}}});
  rig.run({{{0}}});
  rig.pager.discard(0);
  std::latch released(1);
  device.launch("hold", [&] { released.wait(); });
  rig.run({{{0, 0, Access::kWrite}}, {{0, 0, Access::kConsume}}});
  // The one slot is still in use, so this upload cannot start.
  rig.run({{{1}}, {{1, 0, Access::kUpdate}}});
  EXPECT_EQ(rig.pager.counters().upload_bytes, 2 * kSlotBytes);
  released.count_down();
  device.drain();
}

TEST(Pager, AFailureOfTheDeviceReachesTheCallerAndNoResultComesHome) {
  SimulatedDevice device({});
  Rig rig({{"result", Home::kRam, kSlotBytes, kSlotBytes}}, slots_of(0, 1), device);
  device.launch("fault", [] { fail("a fault"); });
  rig.run(scan(1, Access::kWrite));
  EXPECT_THAT([&] { rig.run({{{0, 0, Access::kRead, Side::kHost}}}); }, throws<Error>("a fault"));
  EXPECT_THAT([&] { device.drain(); }, throws<Error>("a fault"));
}

TEST(Pager, ReadsAheadAsFarAsItHasSlots) {
  const auto cpu = make_cpu_device();
  const TempFolder folder;
  Rig rig({{"source", Home::kFile, 10 * kDiskPageBytes, kDiskPageBytes, 10}}, slots_of(4, 0), *cpu);
  rig.pager.attach(0, {std::make_shared<const File>(File::open(
                          folder.write("source", std::string(10 * kDiskPageBytes, 'x'))))});
  rig.pager.schedule(scan(10, Access::kRead));
  EXPECT_EQ(rig.pager.counters().disk_read_bytes, 4 * kDiskPageBytes);
  rig.pager.next();
  EXPECT_EQ(rig.pager.counters().disk_read_bytes, 5 * kDiskPageBytes);
}

TEST(Pager, APartThatIsStillBeingWrittenIsServedFromMemory) {
  const auto cpu = make_cpu_device();
  std::latch served(1);
  Rig rig(on_disk(1), slots_of(1, 0), *cpu, std::make_unique<FaultyDisk>([&](DiskCall&) {
            served.wait();
            return std::nullopt;
          }));
  rig.pager.schedule(scan(1, Access::kWrite));
  rig.pager.next()[0][0] = std::byte{42};
  EXPECT_EQ(rig.pager.counters().disk_write_bytes, kSlotBytes);
  rig.pager.schedule(scan(1, Access::kRead));
  EXPECT_EQ(rig.pager.next()[0][0], std::byte{42});
  EXPECT_EQ(rig.pager.counters().disk_read_bytes, 0);
  served.count_down();
}

TEST(Pager, WhatIsConsumedFromItsSlotNeverReachesTheDisk) {
  const auto cpu = make_cpu_device();
  Rig rig(on_disk(1), slots_of(1, 0), *cpu);
  rig.run({{{0, 0, Access::kWrite}}, {{0, 0, Access::kUpdate}}, {{0, 0, Access::kConsume}}});
  EXPECT_EQ(rig.pager.counters().disk_write_bytes, 0);
}

TEST(Pager, ADiskErrorReachesTheCaller) {
  const auto cpu = make_cpu_device();
  Rig rig(on_disk(4), slots_of(1, 0), *cpu,
          std::make_unique<FaultyDisk>([](DiskCall&) { return -EIO; }));
  EXPECT_THAT([&] { rig.run(scan(4, Access::kWrite)); }, throws<Error>("Input/output error"));
}

TEST(Pager, AWriteThatIsLostIsFoundWhenItIsReadBack) {
  const auto cpu = make_cpu_device();
  int writes = 0;
  Rig rig(on_disk(4), slots_of(1, 0), *cpu, std::make_unique<FaultyDisk>([&](DiskCall& call) {
            return call.write && ++writes == 2 ? std::optional(call.bytes) : std::nullopt;
          }));
  rig.pager.schedule(scan(4, Access::kWrite));
  for (int part = 0; part < 4; ++part) rig.pager.next()[0][0] = std::byte{42};
  EXPECT_THAT([&] { rig.run(scan(4, Access::kRead)); }, throws<DiskError>("its checksum"));
}

TEST(Pager, WhatWasWrittenSurvivesACancelledSchedule) {
  const auto cpu = make_cpu_device();
  for (int taken = 0; taken <= 6; ++taken) {
    Rig rig(on_disk(6), slots_of(3, 0), *cpu);
    rig.pager.schedule(scan(6, Access::kWrite));
    for (int part = 0; part < 6; ++part) rig.pager.next()[0][0] = std::byte{1};
    rig.pager.schedule(scan(6, Access::kUpdate));
    rig.pager.schedule(scan(6, Access::kConsume));
    for (int part = 0; part < taken; ++part) rig.pager.next()[0][0] = std::byte{2};
    rig.pager.cancel();
    rig.pager.schedule(scan(6, Access::kRead));
    for (int part = 0; part < 6; ++part) {
      EXPECT_EQ(std::to_integer<int>(rig.pager.next()[0][0]), part < taken ? 2 : 1);
    }
  }
}

TEST(Pager, AScheduleThatCannotBeServedIsAnErrorAndNoHang) {
  const auto cpu = make_cpu_device();
  Rig rig(on_disk(2), slots_of(1, 0), *cpu);
  const Groups too_wide = {{{0, 0, Access::kWrite}, {0, 1, Access::kWrite}}};
  EXPECT_THAT([&] { rig.run(too_wide); }, throws<Error>("too few slots"));
  EXPECT_THAT([&] { rig.run(scan(1, Access::kRead)); }, throws<Error>("before it is written"));
}

TEST(Store, ChargesExactlyItsFootprint) {
  const auto cpu = make_cpu_device();
  const Rig rig({{"resident", Home::kRam, 5000, 5000}}, slots_of(3, 0), *cpu);
  EXPECT_EQ(kGiB - rig.ram.free_bytes(), 2 * kDiskPageBytes + 3 * kSlotBytes);
}

}  // namespace
}  // namespace headrace
