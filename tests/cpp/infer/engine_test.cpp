#include "ops/kernel_choice.h"
#include "support/serving.h"

namespace headrace {
namespace {

// Some share a start, and one of those ends on a block.
std::vector<Request> mixed_requests() {
  std::vector<Request> requests;
  for (const int64_t length : {1, 150, 31, 96, 33, 170, 96, 64}) {
    requests.push_back(random_request(length > 90 ? 0 : length, length, length < 90 ? 36 : 5));
    requests.back().sampling.seed = requests.size();
    if (length == 33) requests.back().first_scored = 1;
  }
  return requests;
}

TEST(Engine, BatchesChunksPreemptionAndPlacementChangeNoBit) {
  for (const char* config : kTinyConfigs) {
    const TempFolder folder;
    const Model model = make_tiny_model(config, folder);
    for (const DType precision : {DType::kBF16, DType::kF32}) {
      const std::vector<Request> requests = mixed_requests();
      const std::vector<Answer> expected = each_alone(model, precision, requests);
      EXPECT_EQ(Server(model, {{precision}}).answer_all(requests), expected);

      Server tight(model, {{precision, 192, 23, 8, 192}});
      EXPECT_EQ(tight.answer_all(requests), expected);

      Server streamed(model, {.job = {precision}, .streams = true});
      EXPECT_EQ(streamed.answer_all(requests), expected);
      Server behind_a_link(model, {.job = {precision}, .streams = true}, make_simulated());
      EXPECT_EQ(behind_a_link.answer_all(requests), expected);
    }
  }
}

TEST(Engine, EveryBuildGivesTheSameBitsAloneAndInABatch) {
  const TempFolder folder;
  const Model model = make_tiny_model(kTinyConfigs[1], folder);
  for (const Kernels* kernels : cpu::supported_kernels()) {
    const KernelScope scope(kernels);
    const std::vector<Request> requests = {random_request(0, 140, 3), random_request(1, 9, 3)};
    EXPECT_EQ(Server(model, {{DType::kBF16, 192, 37}}).answer_all(requests),
              each_alone(model, DType::kBF16, requests))
        << kernels->name;
  }
}

TEST(Engine, ATruncatedAnswerGoesOnAsIfItHadNeverBeenLonger) {
  Dice dice(0);
  for (const char* config : {kTinyConfigs[0], kTinyConfigs[1], kTinyConfigs[3]}) {
    const TempFolder folder;
    const Model model = make_tiny_model(config, folder);
    const Request request = random_request(0, 50, 90);
    const Answer expected = Server(model, {}).answer(request);
    Server server(model, {});
    server.engine.add(0, request);
    std::map<RequestId, Answer> answers;
    Answer& answer = answers[0];
    for (int64_t steps = 1; server.step(answers), server.engine.has_requests(); ++steps) {
      if (steps % 13 != 0 || steps > 150) continue;
      const int64_t back = steps == 104 ? 45 : dice.between(1, 5);
      const int64_t kept = std::max<int64_t>(std::ssize(answer.ids) - back, 0);
      server.engine.truncate(0, 50 + kept);
      answer.ids.resize(kept);
      answer.logprobs.resize(kept);
    }
    EXPECT_EQ(answer, expected);
    server.answer_all({});
  }
}

TEST(ServingPlan, StaysInsideItsBudgetsAndMoreMemoryNeverLeavesTooShortAContext) {
  const Model model = build_model(Config::parse(
      R"({"model_type": "qwen2", "vocab_size": 151936, "hidden_size": 896, "intermediate_size": 4864,
          "num_hidden_layers": 24, "num_attention_heads": 14, "num_key_value_heads": 2})",
      "config"));
  for (const int64_t vram_bytes : {int64_t{0}, 600 * kMiB, 8 * kGiB}) {
    Hardware hardware;
    hardware.device = {.memory_bytes = vram_bytes, .is_gpu = vram_bytes > 0};
    bool had_room = false;
    for (int64_t ram_bytes = 640 * kMiB; ram_bytes < 2 * kGiB; ram_bytes += 37 * kMiB) {
      const ServingPlan plan = plan_serving(model, {}, hardware, {ram_bytes, vram_bytes, 0});
      EXPECT_LE(plan.ram_bytes, ram_bytes);
      EXPECT_LE(plan.vram_bytes, vram_bytes);
      EXPECT_TRUE(!had_room || plan.context_tokens >= 4096) << ram_bytes;
      EXPECT_TRUE(vram_bytes == 0 ||
                  std::ranges::count(plan.entries, Home::kDevice, &Entry::home) > 130);
      had_room = plan.context_tokens >= 4096;
    }
    EXPECT_TRUE(had_room);
  }
}

class OneModel : public testing::Test {
 protected:
  TempFolder folder_;
  Model model_ = make_tiny_model(kTinyConfigs[0], folder_);
};

TEST_F(OneModel, TheYoungestGivesWayAndStillGetsItsAnswer) {
  const std::vector<Request> requests = {random_request(0, 20, 100), random_request(1, 20, 100)};
  Server server(model_, {{DType::kBF16, 128, 64, 8, 128}});
  EXPECT_EQ(server.answer_all(requests), each_alone(model_, DType::kBF16, requests));
  EXPECT_GT(server.engine.statistics()["preemptions"], 0);
}

TEST_F(OneModel, APromptThatSeveralShareIsComputedOnce) {
  Server server(model_, {});
  const Request request = random_request(0, 128);
  const std::vector<Answer> answers = server.answer_all({request, request, request});
  EXPECT_THAT(answers, testing::Each(answers[0]));
  EXPECT_EQ(answers[0].cached_tokens, 0);
  EXPECT_EQ(answers[1].cached_tokens, 127);
  EXPECT_EQ(answers[2].cached_tokens, 127);
}

TEST_F(OneModel, CancellingInAnyStateFreesTheBlocksAndHarmsNoOther) {
  const std::vector<Request> requests = mixed_requests();
  const std::vector<Answer> expected = each_alone(model_, DType::kBF16, requests);
  Server server(model_, {{DType::kBF16, 192, 40, 4, 256}, folder_.path()}, make_simulated());
  Dice dice(0);
  for (int round = 0; round < 6; ++round) {
    for (int64_t id = 0; id < std::ssize(requests); ++id) server.engine.add(id, requests[id]);
    std::map<RequestId, Answer> answers;
    for (int64_t cancels = 3; server.engine.has_requests(); server.step(answers)) {
      if (dice.between(0, 3) == 0 && cancels-- > 0) server.engine.cancel(dice.between(0, 7));
    }
    const auto ended = [&](const auto& answer) { return answer.second.finish != Finish::kNotYet; };
    EXPECT_GE(std::ranges::count_if(answers, ended), 5);
    for (const auto& [id, answer] : answers | std::views::filter(ended)) {
      EXPECT_EQ(answer, expected[id]);
    }
    server.answer_all({});
  }
}

TEST_F(OneModel, ForcedTokensTakeOnePassAndAFailedGuideStaysWithItsRequest) {
  const auto guide = [](const std::vector<GuideQuery>& queries) {
    std::vector<GuideAnswer> answers;
    answers.reserve(queries.size());
    for (const GuideQuery& query : queries) {
      answers.push_back({{11, 12, 13, 14}, "\x80", query.id == 1 ? "broken" : ""});
    }
    return answers;
  };
  for (const std::optional<int64_t> logprobs : {std::optional<int64_t>(), {0}}) {
    Server server(model_, {.guide = guide});
    Request request = random_request(0, 9, 12);
    request.is_guided = true;
    request.logprobs = logprobs;
    const std::vector<Answer> answers = server.answer_all({request, request});
    EXPECT_THAT(answers[0].ids, testing::ElementsAre(11, 12, 13, 14, 7, 11, 12, 13, 14, 7, 11, 12));
    EXPECT_EQ(answers[1].finish, Finish::kFailed);
    EXPECT_EQ(server.engine.statistics()["steps"], 3);
  }
}

TEST_F(OneModel, APromptThatIsScoredHoldsNoOtherUp) {
  Server server(model_, {{DType::kBF16, 320, 64, 4}});
  Request scored = random_request(0, 300);
  scored.first_scored = 1;
  server.engine.add(0, scored);
  server.engine.add(1, random_request(1, 3, 1));
  std::map<RequestId, Answer> answers;
  server.step(answers);
  EXPECT_EQ(answers[1].finish, Finish::kLength);
}

TEST_F(OneModel, ARequestThatCannotBeServedIsRefused) {
  const Server server(model_, {});
  const auto check = [&](const Request& request) { return [&] { server.engine.check(request); }; };
  EXPECT_THAT(check({}), throws("empty"));
  EXPECT_THAT(check({{5, 301}}), throws("token 301"));
  EXPECT_THAT(check({.prompt = {5}, .sampling = {{{-1, 1}}}}), throws("token -1"));
  EXPECT_THAT(check(random_request(0, 320)), throws("320 tokens"));
}

}  // namespace
}  // namespace headrace
