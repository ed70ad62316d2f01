#include "cluster/sizing.h"
#include "support/basics.h"

namespace headrace {
namespace {

using Verdict = Assignment::Verdict;

// A prompt of 1,000 tokens takes about a second, and a step of decoding 20 ms and 10 for each
// answer.
WorkerModel plain_worker(Role role = Role::kBoth, std::optional<double> pool_token_seconds = {}) {
  return {role, {0.02, 1e-3, 9e-3}, 2048, 64, 1 << 17, 1 << 20, 1 << 20, 1, pool_token_seconds};
}

Arrival prompt_of(TokenId token, int64_t length, std::string_view scope = "") {
  return Arrival::of(std::vector(length, token), scope);
}

Dispatcher dispatcher_of(const std::vector<WorkerModel>& workers, RoutingPolicy policy = {}) {
  policy.pool_bytes = 1 << 20;
  Dispatcher dispatcher(policy, static_cast<int32_t>(workers.size()));
  for (int32_t index = 0; index < std::ssize(workers); ++index) {
    dispatcher.set_worker(index, workers[index], true);
  }
  return dispatcher;
}

TEST(StepCostFit, FindsTheCostsOfNoisyStepsAndNoneUnderZero) {
  const StepCosts real{0.03, 2e-3, 0, 1e-7, 4e-6};
  StepCostFit fit;
  Dice dice(0);
  const auto random_load = [&] {
    StepLoad load;
    for (int64_t run = dice.between(1, 12); run > 0; --run, ++load.logit_rows) {
      load.add_run(static_cast<double>(dice.between(0, 8000)),
                   static_cast<double>(dice.between(0, 20) == 0 ? dice.between(2, 500) : 1));
    }
    return load;
  };
  EXPECT_EQ(fit.costs().seconds(random_load()), 0);
  for (int step = 0; step < 2000; ++step) {
    const StepLoad load = random_load();
    fit.add(load, real.seconds(load) * static_cast<double>(dice.between(90, 110)) / 100);
    for (const Json& cost : Json(fit.costs())) ASSERT_GE(cost.get<double>(), 0);
  }
  for (int step = 0; step < 100; ++step) {
    const StepLoad load = random_load();
    EXPECT_NEAR(fit.costs().seconds(load) / real.seconds(load), 1, 0.04);
  }
}

TEST(Dispatcher, FollowsACachedPrefixUntilItsQueueCostsMoreThanComputing) {
  Dispatcher dispatcher = dispatcher_of({plain_worker(), plain_worker()});
  const Assignment first = dispatcher.assign(0, prompt_of(1, 1000), {0});
  dispatcher.note_end(2, first.ticket, 1);
  EXPECT_EQ(dispatcher.assign(2, prompt_of(1, 1500)).worker, 1);
  EXPECT_NEAR(dispatcher.assign(2, prompt_of(1, 1000, "salted"), {0}).first_token_seconds, 1.58,
              0.02);
  EXPECT_EQ(dispatcher.assign(2, prompt_of(1, 1500)).worker, 0);
  // Both have it now, but one has been restarted.
  dispatcher.set_worker(0, plain_worker(), true);
  EXPECT_EQ(dispatcher.assign(100, prompt_of(1, 1500)).worker, 1);
}

TEST(Dispatcher, CountsATransferOnlyWhereItBeatsComputing) {
  for (const auto& [token_seconds, expected] : {std::pair{1e-4, 0.14}, {1e-2, 1.03}}) {
    const WorkerModel worker = plain_worker(Role::kBoth, token_seconds);
    Dispatcher dispatcher = dispatcher_of({worker, worker});
    dispatcher.note_end(2, dispatcher.assign(0, prompt_of(1, 1000), {0}).ticket, 1);
    EXPECT_NEAR(dispatcher.assign(2, prompt_of(1, 1000), {1}).first_token_seconds, expected, 0.01);
  }
}

TEST(Dispatcher, AWorkerThatHasNotRunIsNotTakenToBeFree) {
  WorkerModel fresh = plain_worker();
  fresh.costs = {};
  Dispatcher dispatcher = dispatcher_of({fresh, plain_worker()});
  EXPECT_NE(dispatcher.assign(0, prompt_of(1, 1000)).worker,
            dispatcher.assign(0, prompt_of(2, 1000)).worker);
}

TEST(Dispatcher, HandsOverOnlyWhatIsWorthItAndOnlyThroughAPool) {
  Dispatcher dispatcher =
      dispatcher_of({plain_worker(Role::kPrefill, 1e-5), plain_worker(Role::kDecode, 1e-5)});
  EXPECT_EQ(dispatcher.assign(0, prompt_of(1, 1000)).prefill, 0);
  EXPECT_EQ(dispatcher.assign(0, prompt_of(2, 40)).prefill, std::nullopt);
  EXPECT_EQ(dispatcher.assign(0, prompt_of(3, 1000), {0}).prefill, std::nullopt);
  EXPECT_EQ(dispatcher.assign(0, prompt_of(3, 1000), {1}).verdict, Verdict::kNoWorker);
  dispatcher.set_worker(1, plain_worker(Role::kDecode));
  EXPECT_EQ(dispatcher.assign(0, prompt_of(4, 1000)).prefill, std::nullopt);
}

TEST(Dispatcher, RejectsForAnswersThatAreStillInPrefill) {
  using enum RoutingPolicy::Rejection;
  for (const auto& [rejection, expected] : {std::pair{kPredicted, 4}, {kCurrent, 20}}) {
    Dispatcher dispatcher =
        dispatcher_of({plain_worker(Role::kPrefill, 1e-5), plain_worker(Role::kDecode, 1e-5)},
                      {.token_seconds = 0.065, .rejection = rejection});
    int accepted = 0;
    for (TokenId token = 0; token < 20; ++token) {
      accepted += dispatcher.assign(0, prompt_of(token, 100)).verdict == Verdict::kAccepted ? 1 : 0;
    }
    EXPECT_EQ(accepted, expected);
  }
}

TEST(Dispatcher, RejectsALateFirstTokenButNeverWhileIdle) {
  Dispatcher dispatcher = dispatcher_of({plain_worker()}, {.first_token_seconds = 1.5});
  const Assignment first = dispatcher.assign(0, prompt_of(1, 3000));
  EXPECT_EQ(first.verdict, Verdict::kAccepted);
  EXPECT_EQ(dispatcher.assign(1, prompt_of(2, 100)).verdict, Verdict::kLateFirstToken);
  dispatcher.note_first_token(1.1, first.ticket);
  EXPECT_EQ(dispatcher.assign(1.1, prompt_of(2, 100)).verdict, Verdict::kAccepted);
}

TEST(Simulator, TakesTheStepsThatCanBeCountedByHand) {
  const std::vector<TracedRequest> trace = {{0, 3000, 11, {1, 2, 3, 4, 5, 6}},
                                            {50, 3000, 1, {1, 2, 3, 4, 7, 8}}};
  Cluster cluster{
      plain_worker(Role::kBoth, 1e-4), 1, 0, {.pool_bytes = 1 << 20, .block_tokens = 512}};
  std::vector<Fate> fates = simulate(trace, cluster, 1);
  EXPECT_NEAR(fates[0].first_token_seconds, 2 * 0.02 + 3 + 0.009, 1e-9);
  EXPECT_NEAR(fates[0].token_seconds, 0.03, 1e-9);
  EXPECT_EQ(fates[1].cached_tokens, 2048);
  EXPECT_NEAR(fates[1].first_token_seconds, 0.02 + 0.952 + 0.009, 1e-9);
  cluster.workers = 2;
  cluster.prefill_workers = 1;
  fates = simulate(trace, cluster, 1);
  EXPECT_NEAR(fates[0].first_token_seconds, 3.049 + 2976 * 1e-4, 1e-9);
}

TEST(Simulator, EndsEveryRequestOfRandomTraces) {
  Dice dice(0);
  for (int round = 0; round < 40; ++round) {
    std::vector<TracedRequest> trace;
    for (double seconds = 0; trace.size() < 80;
         seconds += static_cast<double>(dice.between(0, 3)) / 4) {
      trace.push_back({seconds,
                       dice.between(1, 5000),
                       dice.between(1, 60),
                       {static_cast<uint64_t>(dice.between(0, 3))}});
    }
    Cluster cluster{plain_worker(Role::kBoth, 1e-4),
                    static_cast<int32_t>(dice.between(2, 5)),
                    static_cast<int32_t>(dice.between(0, 1)),
                    {.pool_bytes = 4096, .block_tokens = 512}};
    cluster.worker.kv_tokens = dice.between(5100, 20000);
    cluster.worker.sequences = dice.between(1, 9);
    cluster.worker.step_tokens = dice.between(4, 600);
    for (const Fate& fate : simulate(trace, cluster, 1)) {
      ASSERT_TRUE(fate.is_served);
      ASSERT_GT(fate.first_token_seconds, 0.02);
    }
  }
}

}  // namespace
}  // namespace headrace
