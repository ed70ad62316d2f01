#pragma once

#include <map>

#include "device/simulated_device.h"
#include "infer/engine.h"
#include "models/loading/drafts.h"
#include "plan/hardware/profile.h"
#include "plan/serving/speculation_plan.h"
#include "support/tiny_model.h"

namespace headrace {

// One group of the cache, where kTinyConfigs[0] also has a window.
inline constexpr const char* kFullAttentionConfig =
    R"({"model_type": "qwen3", "vocab_size": 301, "hidden_size": 70, "intermediate_size": 150,
        "num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 18})";

// What a request gave in all.
struct Answer {
  std::vector<TokenId> ids;
  std::vector<float> logprobs;
  int64_t cached_tokens = 0;
  Finish finish = Finish::kNotYet;

  void add(const Output& output) {
    EXPECT_EQ(finish, Finish::kNotYet);
    for (const Token& token : output.tokens) {
      ids.push_back(token.id);
      logprobs.push_back(token.logprob);
    }
    cached_tokens = output.cached_tokens;
    finish = output.finish;
  }

  // The bits of the result, however it was come by.
  bool operator==(const Answer& other) const {
    return ids == other.ids && logprobs == other.logprobs && finish == other.finish;
  }
};

inline std::ostream& operator<<(std::ostream& out, const Answer& answer) {
  return out << testing::PrintToString(std::pair(answer.ids, answer.logprobs));
}

inline Request random_request(uint64_t seed, int64_t length, int64_t max_tokens = 6) {
  Dice dice(seed);
  Request request{.max_tokens = max_tokens, .sampling = {.seed = seed}, .logprobs = 0};
  while (std::ssize(request.prompt) < length) {
    request.prompt.push_back(static_cast<TokenId>(dice.between(0, 300)));
  }
  return request;
}

// It has the first `shared` tokens of every other that this gives.
inline Request forked_request(int64_t shared, int64_t length, uint64_t seed) {
  Request request = random_request(seed, length);
  std::ranges::copy(random_request(0, shared).prompt, request.prompt.begin());
  return request;
}

// As planned. Each leaves the one before it within a block, so some lend what they have borrowed.
inline std::vector<Request> forking_requests() {
  std::vector<Request> requests;
  Request request = random_request(0, 270, 3);
  request.sampling.logit_bias = {{7, 100}};
  request.kept_tokens = 256;
  for (const int64_t fork : {0, 259, 263, 267, 140, 145}) {
    request.prompt[fork] = (request.prompt[fork] + 1) % 300;
    requests.push_back(request);
  }
  return requests;
}

struct ServerOptions {
  ServingJob job;
  std::optional<std::filesystem::path> kv_dir;
  std::optional<int64_t> kv_bytes;
  bool streams = false;  // Each weight is anywhere.
  std::optional<CacheSize> ram_pool;
  std::optional<CacheSize> pool;
  DiskFactory make_disk = make_disk_backend;
  Guide guide = nullptr;
  Drafters drafters = {Speculation::kOff};
  DraftHooks hooks;
};

inline Drafters drafter_from(Speculation kind, const std::filesystem::path& folder,
                             const Model& target, DType precision = DType::kBF16) {
  return {kind, [=, &target](Speculation) {
            const ModelFiles files{folder / "config.json", folder};
            if (kind == Speculation::kModel) {
              return std::make_shared<const Model>(open_draft(files, target, precision));
            }
            return std::make_shared<const Model>(open_low_bit_copy(files, target).value());
          }};
}

inline ServingPlan plan_for(const Model& model, const Device& device, ServerOptions options) {
  const Hardware hardware = describe_machine(device, ".");
  options.job.context_tokens = options.job.context_tokens.value_or(320);
  options.job.sequences = options.job.sequences.value_or(8);
  options.job.step_tokens = options.job.step_tokens.value_or(256);
  ServingPlan plan =
      plan_speculation(model, options.job, options.drafters, hardware, {8 * kGiB, 8 * kGiB, kGiB});
  if (options.ram_pool) plan.ram_pool = options.ram_pool;
  plan.pool = options.pool.value_or(plan.pool);
  if (!options.streams) return plan;
  Dice dice(model.parameter_count());
  std::vector<Home> homes(model.parameters.size());
  for (Home& home : homes) {
    home = std::array{Home::kFile, Home::kRam,
                      Home::kDevice}[dice.between(0, hardware.shares_memory() ? 1 : 2)];
  }
  plan.place_weights(model, hardware, homes, 2);
  plan.ram_bytes += 16 * kMiB;
  plan.vram_bytes += 16 * kMiB;
  return plan;
}

// An engine with all that it needs, held to the plan's own figures.
struct Server {
  Server(const Model& model, const ServerOptions& options,
         std::unique_ptr<Device> on = make_cpu_device())
      : device(std::move(on)),
        plan(plan_for(model, *device, options)),
        engine(model, plan, {*device, ram, vram, folder.path(), nullptr, options.make_disk},
               {options.kv_dir ? find_disk_cache(*options.kv_dir, options.kv_bytes, plan.cache)
                               : std::vector<DiskCacheSite>(),
                {},
                true},
               options.guide, options.hooks) {}

  void step(std::map<RequestId, Answer>& answers) {
    for (const Output& output : engine.step()) {
      answers[output.id].add(output);
    }
  }

  // All at once. It then lets the cache finish its writes.
  std::vector<Answer> answer_all(const std::vector<Request>& requests) {
    for (int64_t id = 0; id < std::ssize(requests); ++id) engine.add(id, requests[id]);
    std::map<RequestId, Answer> answers;
    while (engine.has_requests()) step(answers);
    while (engine.write_behind(true)) {
    }
    EXPECT_EQ(engine.statistics()["cache"]["blocks_in_use"], 0);
    const auto values = answers | std::views::values;
    return {values.begin(), values.end()};
  }

  Answer answer(const Request& request) { return answer_all({request}).at(0); }

  int64_t count(const char* tier, const char* figure) {
    return engine.statistics()["cache"]["tiers"][tier][figure];
  }

  TempFolder folder;
  std::unique_ptr<Device> device;
  ServingPlan plan;
  Budget ram{"RAM", plan.ram_bytes};
  Budget vram{"VRAM", plan.vram_bytes, device->reserved_bytes()};
  Engine engine;
};

inline std::vector<Answer> each_alone(const Model& model, DType precision,
                                      std::vector<Request> requests) {
  Server server(model, {{precision}});
  std::vector<Answer> answers;
  for (Request& request : requests) {
    request.cache_salt = std::to_string(answers.size());
    EXPECT_EQ(answers.emplace_back(server.answer(request)).cached_tokens, 0);
  }
  return answers;
}

// The tokens that each took from the cache, which must have changed no bit.
inline std::vector<int64_t> cached(const Model& model, Server& server,
                                   const std::vector<Request>& requests) {
  const std::vector<Answer> answers = server.answer_all(requests);
  EXPECT_EQ(answers, each_alone(model, DType::kBF16, requests));
  std::vector<int64_t> counts(answers.size());
  std::ranges::transform(answers, counts.begin(), &Answer::cached_tokens);
  return counts;
}

inline std::unique_ptr<Device> make_simulated(uint64_t seed = 0) {
  return std::make_unique<SimulatedDevice>(
      SimulatedDevice::Options{.max_delay_seconds = 20e-6, .seed = seed});
}

}  // namespace headrace
