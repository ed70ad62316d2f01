#include "ops/kernel_choice.h"
#include "support/faulty_disk.h"
#include "support/serving.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;

// The ratios are those of one LRU pool, which touches a request's blocks from the last to the
// first.
TEST(PrefixCache, MeetsTheHitRatiosOfTheConversationTrace) {
  const fs::path path = HEADRACE_SHARED "/data/traces/conversation_trace.jsonl";
  if (!exists(path)) GTEST_SKIP() << "needs the real data files in ../shared/data";
  std::vector<std::pair<BlockTable, std::vector<TokenId>>> requests;
  std::ifstream lines(path);
  for (std::string line; std::getline(lines, line);) {
    auto& [table, tokens] = requests.emplace_back();
    const Json request = Json::parse(line);
    for (const TokenId id : request["hash_ids"]) tokens.insert(tokens.end(), kBlockTokens, id);
  }
  for (const auto& [slots, ratio] : {std::pair{1'000, 0.0445},
                                     {10'000, 0.2116},
                                     {30'000, 0.3257},
                                     {50'000, 0.3546},
                                     {300'000, 0.3664}}) {
    PrefixCache cache({{{.layers = 1, .layer_bytes = kDiskPageBytes}}}, {slots},
                      std::vector<Tiers>(1), 1, false);
    double hits = 0;
    double blocks = 0;
    for (auto& [table, tokens] : requests) {
      ASSERT_EQ(cache.admit(table, {tokens, std::ssize(tokens)}),
                PrefixCache::Admission::kAdmitted);
      hits += static_cast<double>(table.full);
      blocks += static_cast<double>(table.groups[0].slots.size());
      cache.publish(table, tokens);
      cache.release(table);
    }
    fmt::print("{} blocks: {:.4f}\n", slots, hits / blocks);
    EXPECT_GE(hits / blocks, ratio - 0.00005) << slots;
  }
}

TEST(RestoreChoice, TakesTheQuickerWayAndTriesASlowTierAgain) {
  RestoreChoice choice(2);
  EXPECT_TRUE(choice.loads_from(1));
  choice.note_compute(1, 1e-3);
  choice.note_load(0, 500, 0.05);
  for (int i = 0; i < 60; ++i) choice.note_load(0, 1, 5e-3);
  choice.note_load(1, 1, 1e-2);
  EXPECT_TRUE(choice.loads_from(0));
  int refusals = 0;
  while (!choice.loads_from(1)) ++refusals;
  EXPECT_THAT(refusals, testing::AllOf(testing::Gt(10), testing::Lt(50)));
}

class LastingCache : public testing::Test {
 protected:
  Server start(std::unique_ptr<Device> device = make_cpu_device()) const {
    return {model_, options_, std::move(device)};
  }

  fs::path file(const char* name) const {
    return find_disk_cache(kv_.path(), {}, CacheLayout::of(model_, DType::kBF16))[0].folder / name;
  }

  void overwrite(const char* name, const std::string& bytes) const {
    std::ofstream(file(name), std::ios::binary) << bytes;
  }

  TempFolder folder_;
  TempFolder kv_;
  Model model_ = make_tiny_model(kFullAttentionConfig, folder_);
  ServerOptions options_{{DType::kBF16, 192, 64, 4, 192}, kv_.path()};
  Request request_ = random_request(0, 170);
  Answer expected_ = Server(model_, {}).answer(request_);
};

TEST_F(LastingCache, EveryTierGivesTheBitsOfComputing) {
  for (uint64_t seed = 0; seed < 3; ++seed) {
    Server server = start(make_simulated(seed));
    const Answer first = server.answer(request_);
    EXPECT_EQ(first, expected_);
    EXPECT_EQ(first.cached_tokens, seed == 0 ? 0 : 160);
    EXPECT_EQ(server.count("disk", "loaded_bytes") > 0, seed > 0);
    server.answer(random_request(seed + 1, 180));
    const Answer again = server.answer(request_);
    EXPECT_EQ(again, expected_);
    EXPECT_EQ(again.cached_tokens, 160);
    EXPECT_EQ(server.count("ram", "loaded_bytes"), 5 * server.plan.cache.block_bytes());
  }
  EXPECT_EQ(start().answer(request_).cached_tokens, 160);
}

TEST_F(LastingCache, RestoresThatCannotAllFitStillAllFinish) {
  const std::vector<Request> requests = {request_, random_request(1, 170), request_,
                                         random_request(2, 170)};
  const std::vector<Answer> expected = start().answer_all(requests);
  const std::vector<Answer> restored = start().answer_all(requests);
  EXPECT_EQ(restored, expected);
  for (const Answer& answer : restored) EXPECT_EQ(answer.cached_tokens, 160);
}

TEST_F(LastingCache, EveryBlockReachesTheDiskThroughASmallRamTier) {
  options_.job.cache_tokens = 2048;
  options_.job.step_tokens = 1024;
  options_.ram_pool = {6};
  std::vector<Request> requests(8);
  for (size_t i = 0; i < requests.size(); ++i) requests[i] = random_request(i, 170, 1);
  Server server = start(make_simulated());
  server.answer_all(requests);
  EXPECT_EQ(server.count("disk", "blocks"), 8 * 5);
}

TEST_F(LastingCache, ItsKeysAreOfContentSaltAndTypeAndNotOfPaths) {
  start().answer(request_);
  const TempFolder elsewhere;
  const Model same = make_tiny_model(kFullAttentionConfig, elsewhere);
  EXPECT_EQ(Server(same, options_).answer(request_).cached_tokens, 160);
  options_.streams = true;
  EXPECT_EQ(start().answer(request_).cached_tokens, 160);
  Request salted = request_;
  salted.cache_salt = "other";
  EXPECT_EQ(start().answer(salted).cached_tokens, 0);

  const float changed = 0.25;
  File::reopen(folder_.path() / "model.safetensors")
      .write(model_.parameters[7].source.offset, &changed, sizeof changed);
  EXPECT_THAT([&] { start().answer(request_); }, throws<Error>("has changed while it was in use"));
  const Model other = open_model(folder_.path());
  EXPECT_EQ(Server(other, options_).answer(request_).cached_tokens, 0);
  options_.job.precision = DType::kF32;
  EXPECT_EQ(Server(other, options_).answer(request_).cached_tokens, 0);
}

TEST_F(LastingCache, AFlippedBitIsAMissAndIsMended) {
  start().answer(request_);
  Dice dice(0);
  for (int round = 0; round < 12; ++round) {
    const char* name = round % 2 == 0 ? "blocks" : "records";
    std::string bytes = contents_of(file(name));
    const CacheGroup group = CacheLayout::of(model_, DType::kBF16).groups[0];
    const int64_t at =
        round % 2 == 0 ? dice.between(0, 2) * 2 * kMiB + dice.between(0, 5 * group.layer_bytes - 1)
                       : dice.between(0, 4) * BlockRecords::record_bytes(3) +
                             dice.between(8, BlockRecords::record_bytes(3) - 1);
    bytes[at] = static_cast<char>(bytes[at] ^ (1 << dice.between(0, 7)));
    overwrite(name, bytes);
    const Answer answer =
        start(round % 3 == 0 ? make_simulated() : make_cpu_device()).answer(request_);
    EXPECT_EQ(answer, expected_);
    EXPECT_LT(answer.cached_tokens, 160) << round;
    EXPECT_EQ(start().answer(request_).cached_tokens, 160) << round;
  }
}

TEST_F(LastingCache, AnotherRequestsBlocksOrRecordsAreNeverServed) {
  start().answer(request_);
  const std::string own_blocks = contents_of(file("blocks"));
  const std::string own_records = contents_of(file("records"));
  remove_all(file("blocks").parent_path());
  start().answer(random_request(1, 170));
  const std::string other_records = contents_of(file("records"));
  overwrite("records", own_records);
  {
    Server server = start();
    EXPECT_EQ(server.answer(request_), expected_);
    EXPECT_EQ(server.count("disk", "damaged_blocks"), 5);
  }
  overwrite("blocks", own_blocks);
  overwrite("records", own_records);
  Server server = start();
  overwrite("records", other_records);
  const Answer answer = server.answer(request_);
  EXPECT_EQ(answer, expected_);
  EXPECT_EQ(answer.cached_tokens, 0);
}

TEST_F(LastingCache, FailedAndLostWritesAndCutFilesAreMisses) {
  for (const bool reported : {true, false}) {
    options_.make_disk = [reported] {
      return std::make_unique<FaultyDisk>([reported](DiskCall& call) {
        return call.write ? std::optional(reported ? -ENOSPC : call.bytes) : std::nullopt;
      });
    };
    {
      Server server = start();
      EXPECT_EQ(server.answer(request_), expected_);
      const std::string trouble = server.engine.statistics()["cache"]["tiers"]["disk"]["trouble"];
      EXPECT_EQ(server.count("disk", "blocks"), reported ? 0 : 5);
      EXPECT_EQ(trouble.empty(), !reported);
    }
    const Answer answer = start().answer(request_);
    EXPECT_EQ(answer, expected_);
    EXPECT_EQ(answer.cached_tokens, 0);
  }
  options_.make_disk = make_disk_backend;
  for (const char* name : {"records", "blocks"}) {
    start().answer(request_);
    resize_file(file(name), file_size(file(name)) / 2);
    EXPECT_EQ(start().answer(request_), expected_);
  }
}

TEST_F(LastingCache, ItKeepsToItsSizeAndRemembersWhatWasUsedLast) {
  options_.kv_bytes = 7 * kMiB;
  const auto fill = [&](uint64_t first) {
    Server server = start();
    for (uint64_t seed = first; seed < first + 35; ++seed) {
      server.answer(random_request(seed, 170, 1));
    }
  };
  start().answer(request_);
  fill(100);
  start().answer(request_);
  fill(200);
  EXPECT_LE(file_size(file("blocks")) + file_size(file("records")), 7 * kMiB);
  EXPECT_EQ(start().answer(request_).cached_tokens, 160);
  EXPECT_EQ(start().answer(random_request(100, 170)).cached_tokens, 0);
  options_.kv_bytes = kMiB;
  EXPECT_THAT([&] { start(); }, throws("The smallest that works is 7MiB"));
}

TEST_F(LastingCache, ItIsItsOwnersAloneAndOneProcessAtATime) {
  const Server server = start();
  for (const fs::path& path : {file("blocks"), file("records"), file("blocks").parent_path()}) {
    EXPECT_EQ(status(path).permissions() & (fs::perms::group_all | fs::perms::others_all),
              fs::perms::none);
  }
  EXPECT_THAT([&] { start(); }, throws("another process"));
}

// Reads of the last layer are held until the first has been computed on, which would be a hang if
// the step waited for all of them at its start.
TEST_F(LastingCache, ALayerIsComputedWhileTheNextLoadsInOneReadEach) {
  start().answer(request_);
  static std::atomic<bool> restoring;
  static std::atomic<int> reads;
  static std::atomic<int> norms;
  restoring = false;
  reads = norms = 0;
  options_.make_disk = [] {
    return std::make_unique<FaultyDisk>([](DiskCall& call) -> std::optional<int64_t> {
      if (!restoring || call.write || ++reads < 3) return std::nullopt;
      for (int tries = 0; norms == 0 && tries < 5000; ++tries) usleep(1000);
      return norms > 0 ? std::nullopt : std::optional(-EIO);
    });
  };
  Kernels counting = *kernels_in_use();
  counting.norm = [](const NormArgs& args, const Matrix& out) {
    ++norms;
    default_kernels().kernels->norm(args, out);
  };
  const KernelScope scope(&counting);
  Server server = start();
  restoring = true;
  EXPECT_EQ(server.answer(request_).cached_tokens, 160);
  EXPECT_EQ(reads, 3);
}

}  // namespace
}  // namespace headrace
