#include "infer/sampler.h"
#include "support/serving.h"

namespace headrace {
namespace {

constexpr const char* kWindowsAndExperts =
    R"({"model_type": "gpt_oss", "vocab_size": 301, "hidden_size": 32, "intermediate_size": 32,
        "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16,
        "sliding_window": 9, "num_local_experts": 3, "num_experts_per_tok": 2})";

// It is a function of what was drawn, as a grammar is.
std::vector<GuideAnswer> follow_rules(const std::vector<GuideQuery>& queries) {
  std::vector<GuideAnswer> answers;
  for (const GuideQuery& query : queries) {
    GuideAnswer& answer = answers.emplace_back();
    if (query.sampled == 2) answer.forced = {3, 1};
    if (query.sampled == 1) answer.allowed = std::string(1, '\x1d');
  }
  return answers;
}

// Random weights agree on nothing, so most answers are led to a few tokens.
Request any_request(Dice& dice, bool has_adapter) {
  Request request = random_request(dice.between(0, 2), dice.between(1, 90), dice.between(1, 70));
  Sampling& sampling = request.sampling;
  sampling.seed = dice.between(0, 1000);
  for (TokenId id = 0, count = static_cast<TokenId>(dice.between(0, 6)); id < count; ++id) {
    sampling.logit_bias.emplace_back(id, 12);
  }
  sampling.temperature = std::array{0.0F, 0.0F, 0.3F, 1.0F}[dice.between(0, 3)];
  if (dice.between(0, 3) == 0) sampling.top_k = 3;
  if (dice.between(0, 3) == 0) sampling.top_p = 0.8F;
  if (dice.between(0, 3) == 0) sampling.min_p = 0.1F;
  if (dice.between(0, 3) == 0) sampling.repetition_penalty = 1.2F;
  if (dice.between(0, 3) == 0) sampling.frequency_penalty = 0.1F;
  if (dice.between(0, 5) == 0) request.end_ids = {4};
  if (dice.between(0, 5) == 0) request.first_scored = 1;
  if (!request.first_scored && dice.between(0, 3) == 0) request.logprobs.reset();
  if (has_adapter && dice.flip()) request.adapter = 0;
  request.is_guided = dice.between(0, 3) == 0;
  return request;
}

ServerOptions any_budget(Dice& dice, ServerOptions options, bool is_tight) {
  options.job.context_tokens = 192;
  options.job.sequences = dice.between(is_tight ? 6 : 1, 8);
  options.job.step_tokens = std::array{23, 64, 256}[dice.between(0, 2)];
  if (is_tight) options.job.cache_tokens = 192;
  options.streams = dice.between(0, 2) == 0;
  options.hooks.is_eager = dice.between(0, 5) > 0;
  return options;
}

class EachFamily : public testing::TestWithParam<const char*> {};

TEST_P(EachFamily, SpeculationChangesNoBit) {
  const TempFolder model_folder;
  const TempFolder lora_folder;
  const TempFolder other;
  Model model = make_tiny_model(GetParam(), model_folder);
  save_tiny_adapter(model_folder, lora_folder, {.rank = 3, .alpha = 3}, 1);
  add_stored_adapter(model, lora_folder.path());
  Dice dice(model.parameter_count() + GTEST_FLAG_GET(random_seed));
  make_tiny_model(kTinyConfigs[dice.between(0, 3)], other);
  const std::array<std::pair<Speculation, const TempFolder*>, 4> drafters = {
      {{Speculation::kNgram, &model_folder},
       {Speculation::kSelf, &model_folder},
       {Speculation::kModel, &model_folder},
       {Speculation::kModel, &other}}};
  std::map<Speculation, int64_t> accepted;
  int64_t preemptions = 0;
  int turn = 0;
  for (int round = 0; round < 3; ++round) {
    ServerOptions plain{.job = {round % 3 == 1 ? DType::kF32 : DType::kBF16},
                        .guide = follow_rules};
    plain.job.has_int8_cache = round % 3 == 2;
    std::vector<Request> requests(6);
    for (Request& request : requests) request = any_request(dice, true);
    const std::vector<Answer> expected = Server(model, plain).answer_all(requests);
    for (const auto& [kind, source] : drafters) {
      SCOPED_TRACE(fmt::format("round {}, {}", round, name_of(kind)));
      ServerOptions options = any_budget(dice, plain, turn++ % 3 == 0);
      options.drafters = drafter_from(kind, source->path(), model, plain.job.precision);
      std::atomic<int64_t> guessed = 0;
      options.hooks.listener = [&](const auto&, const auto&) { ++guessed; };
      Server server(model, options, dice.between(0, 3) == 0 ? make_simulated() : make_cpu_device());
      ASSERT_EQ(server.answer_all(requests), expected);
      // What the accepted rows left in the cache is used now.
      ASSERT_EQ(server.answer_all(requests), expected);
      EXPECT_EQ(guessed > 0, kind != Speculation::kNgram);
      accepted[kind] += server.engine.statistics()["accepted_tokens"].get<int64_t>();
      preemptions += server.engine.statistics()["preemptions"].get<int64_t>();
    }
  }
  EXPECT_THAT(accepted, testing::Each(testing::Pair(testing::_, testing::Gt(20))));
  EXPECT_GT(preemptions, 0);
}

INSTANTIATE_TEST_SUITE_P(Speculation, EachFamily,
                         testing::Values(kTinyConfigs[0], kFullAttentionConfig, kTinyConfigs[2],
                                         kTinyConfigs[3], kTinyConfigs[4], kWindowsAndExperts));

TEST(Speculation, ANextTurnFindsWhatWasAcceptedInTheCache) {
  for (int i = 0; i < 6; ++i) {
    const char* config = std::array{kFullAttentionConfig, kTinyConfigs[0], kTinyConfigs[3]}[i % 3];
    const Speculation kind = i < 3 ? Speculation::kModel : Speculation::kSelf;
    const TempFolder folder;
    const Model model = make_tiny_model(config, folder);
    Server plain(model, {});
    Server server(
        model, {.drafters = drafter_from(kind, folder.path(), model), .hooks = {.is_eager = true}});
    Request request = random_request(0, 40, 70);
    request.sampling.top_k = 8;
    for (int turn = 0; turn < 3; ++turn) {
      const Answer expected = plain.answer(request);
      const Answer answer = server.answer(request);
      EXPECT_EQ(answer, expected);
      EXPECT_EQ(answer.cached_tokens, expected.cached_tokens);
      std::ranges::copy(answer.ids, std::back_inserter(request.prompt));
      request.prompt.push_back(turn);
    }
    EXPECT_GT(server.engine.statistics()["accepted_tokens"], 70);
  }
}

TEST(Speculation, AnEarlierAnswerIsADraftOnlyUnderItsSalt) {
  const TempFolder folder;
  const Model model = make_tiny_model(kFullAttentionConfig, folder);
  Server server(model, {.drafters = {Speculation::kNgram}, .hooks = {.is_eager = true}});
  const auto accepted = [&](const char* salt) {
    Request request = random_request(0, 9, 60);
    request.cache_salt = salt;
    const int64_t before = server.engine.statistics()["accepted_tokens"];
    server.answer(request);
    return server.engine.statistics()["accepted_tokens"].get<int64_t>() - before;
  };
  EXPECT_LT(accepted("one"), 5);
  EXPECT_GT(accepted("one"), 40);
  EXPECT_LT(accepted("another"), 5);
}

TEST(Sampler, DrawsFollowTheSoftmax) {
  constexpr int kDraws = 20000;
  std::vector<float> logits(700, -30);
  const std::array<TokenId, 5> ids = {0, 1, 255, 256, 699};
  double total = 0;
  for (size_t i = 0; i < ids.size(); ++i) total += std::exp(logits[ids[i]] = 0.5F * i);
  std::map<TokenId, int> counts;
  for (uint64_t seed = 0; seed < kDraws; ++seed) {
    std::vector<float> row = logits;
    const std::vector<TokenId> tokens(1 + seed % 7);
    ++counts[LogitRow(row).sample({.seed = seed / 7}, tokens, 1, "").value()];
  }
  double chi_square = 0;
  for (const TokenId id : ids) {
    const double expected = kDraws * std::exp(logits[id]) / total;
    chi_square += std::pow(counts[id] - expected, 2) / expected;
  }
  EXPECT_LT(chi_square, 18.47);  // The 99.9th percentile, at four degrees of freedom.
}

}  // namespace
}  // namespace headrace
