#include "infer/service.h"

#include <poll.h>

#include "support/redis_server.h"
#include "support/serving.h"

namespace headrace {
namespace {

// Until so many requests have ended. It passes over those with a negative id.
std::map<RequestId, Answer> collect(Service& service, int64_t count) {
  std::map<RequestId, Answer> answers;
  while (count > 0) {
    pollfd ready{service.descriptor(), POLLIN};
    poll(&ready, 1, -1);
    for (const Output& output : service.take()) {
      if (output.id < 0) continue;
      answers[output.id].add(output);
      count -= output.finish == Finish::kNotYet ? 0 : 1;
    }
  }
  return answers;
}

Answer answer_anew(const ServingOptions& options, const Request& request) {
  Service service(options, nullptr, nullptr);
  service.submit({{0, request}});
  return collect(service, 1).at(0);
}

ServingOptions options_for(const std::filesystem::path& model, DType precision) {
  ServingOptions options{.job = {precision, 256, 64, 4}, .always_loads = true};
  options.model = model;
  options.device = "cpu";
  options.threads = 2;
  return options;
}

TEST(Service, ThreadsSubmitCancelAndAskWhileItComputes) {
  const TempFolder folder;
  const TempFolder kv;
  const Model model = make_tiny_model(kTinyConfigs[0], folder);
  std::vector<Request> requests;
  for (uint64_t seed = 1; seed <= 8; ++seed) requests.push_back(forked_request(70, 100, seed));
  const std::vector<Answer> expected = each_alone(model, DType::kBF16, requests);

  ServingOptions options = options_for(folder.path(), DType::kBF16);
  options.kv_dir = kv.path();
  Service service(options, nullptr, nullptr);
  const auto client = [&](RequestId first) {
    for (RequestId id = first; id < std::ssize(requests); id += 2) {
      service.submit({{id, requests[id]}, {-1 - id, random_request(id, 40, 200)}});
      EXPECT_TRUE(Json::parse(service.statistics()).contains("waiting"));
      usleep(2000);
      service.cancel(-1 - id);
    }
  };
  const std::jthread even(client, 0);
  const std::jthread odd(client, 1);
  for (const auto& [id, answer] : collect(service, std::ssize(requests))) {
    EXPECT_EQ(answer, expected[id]);
  }
}

// Blocks go from an earlier release's folder to a server that engines share, and come back.
TEST(Service, JointBlocksAndTheSharedPoolGiveTheAnswerOfComputing) {
  for (const auto& [kind, length] : {std::pair{"windows", 110}, {"states", 80}}) {
    const TempFolder folder;
    const std::string unpack = fmt::format("tar xJf '{}/kv-{}-v1.tar.xz' -C '{}'", HEADRACE_STORED,
                                           kind, folder.path().string());
    ASSERT_EQ(std::system(unpack.c_str()), 0);  // NOLINT(bugprone-command-processor)
    Request request{.prompt = std::vector<TokenId>(length),
                    .max_tokens = 3,
                    .sampling = {.temperature = 0},
                    .logprobs = 0};
    std::iota(request.prompt.begin(), request.prompt.end(), 0);
    ServingOptions options = options_for(folder.path() / "model", DType::kF32);
    const Answer cold = answer_anew(options, request);

    const RedisServer pool;
    options.shared_tier = pool_at(pool.address());
    for (const bool has_folder : {true, false}) {
      options.kv_dir = has_folder ? std::optional(folder.path() / "kv") : std::nullopt;
      const Answer warm = answer_anew(options, request);
      EXPECT_EQ(warm.cached_tokens, round_down(length, kBlockTokens));
      EXPECT_THAT(warm.logprobs, testing::Pointwise(testing::FloatNear(1e-4), cold.logprobs));
    }
  }
}

}  // namespace
}  // namespace headrace
