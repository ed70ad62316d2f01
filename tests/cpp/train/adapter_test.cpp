#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>

#include "ops/linear/linear.h"
#include "support/serving.h"

namespace headrace {
namespace {

TEST(Dropout, DropsItsShareAndGoesByTheTokensNumber) {
  const Tensor ones = at::ones({300, 101});
  const Tensor kept = ones.clone();
  drop({0.25F, 1}, ones, kept);
  EXPECT_NEAR(kept.mean().item<double>(), 0.75, 0.01);
  EXPECT_LT(kept.mean(0).sub(0.75).abs().max().item<double>(), 0.1);
  const Tensor other = ones.clone();
  drop({0.25F, random_bits(1, 0)}, ones, other);
  EXPECT_NEAR(kept.mul(other).mean().item<double>(), 0.75 * 0.75, 0.01);
  const Tensor later = at::ones({200, 101});
  drop({0.25F, 1, 100}, later, later);
  EXPECT_TRUE(later.equal(kept.slice(0, 100)));
}

TEST(LowRank, WithDropoutGivesTheGradientsOfAutograd) {
  const Tensor matrix = at::randn({37, 29});
  const Tensor x = at::randn({70, 29}).requires_grad_();
  const Tensor up = at::randn({37, 3}).requires_grad_();
  const Tensor down = at::randn({3, 29}).requires_grad_();
  const Tensor d_out = at::randn({70, 37});
  const Dropout dropout{0.3F, 5, 11};
  const Tensor mask = at::ones({70, 29});
  drop(dropout, mask, mask);
  const Tensor expected = x.mm(matrix.t()).add(x.mul(mask).div(0.7).mm(down.t()).mm(up.t()), 1.5);
  expected.backward(d_out);

  GradientSink d_up{at::empty({37, 3})};
  GradientSink d_down{at::empty({3, 29})};
  const std::vector<Adaptation> adaptations{{.up = {up.detach(), false, &d_up},
                                             .down = {down.detach(), false, &d_down},
                                             .scale = 1.5F,
                                             .dropout = dropout}};
  const Affine affine{{.value = matrix, .adaptations = &adaptations}};
  const Tensor out = at::empty({70, 37});
  const Tensor d_x = at::empty({70, 29});
  linear(x.detach(), affine, out);
  const LinearBackward backward(d_out, affine);
  backward.to_input(d_x);
  backward.to_weights(x.detach());
  for (const auto& [actual, wanted] : {std::pair{out, expected},
                                       {d_x, x.grad()},
                                       {d_up.sum, up.grad()},
                                       {d_down.sum, down.grad()}}) {
    EXPECT_TRUE(actual.allclose(wanted, 1e-4, 1e-3));
  }
}

class ServedAdapters : public testing::TestWithParam<const char*> {
 protected:
  ServedAdapters() {
    make_tiny_model(GetParam(), folder_);
    save_tiny_adapter(folder_, adapters_[0], tiny_lora(), 0);
    save_tiny_adapter(folder_, adapters_[1], {.rank = 19}, 1);
  }

  Model model_with(std::initializer_list<size_t> indices) const {
    Model model = open_model(folder_.path());
    for (const size_t index : indices) add_stored_adapter(model, adapters_.at(index).path());
    return model;
  }

  static Request request_for(std::optional<int32_t> adapter, int64_t length = 75) {
    Request request = random_request(0, length);
    request.prompt[1] = 150;
    request.adapter = adapter;
    return request;
  }

  TempFolder folder_;
  std::array<TempFolder, 2> adapters_;
};

INSTANTIATE_TEST_SUITE_P(Families, ServedAdapters, testing::ValuesIn(kTinyConfigs),
                         [](const auto& config) { return std::to_string(config.index); });

TEST_P(ServedAdapters, EachRequestGetsTheBitsOfAServerWithItsAdapterAlone) {
  const std::array alone = {model_with({}), model_with({0}), model_with({1})};
  std::vector<Request> requests;
  std::vector<Answer> expected;
  for (const int64_t length : {70, 5, 100}) {
    for (const int32_t which : {2, 0, 1}) {
      requests.push_back(request_for(which == 0 ? std::nullopt : std::optional(which - 1), length));
      expected.push_back(
          Server(alone.at(which), {})
              .answer(request_for(which == 0 ? std::nullopt : std::optional(0), length)));
    }
  }
  EXPECT_NE(expected[0], expected[1]);
  EXPECT_NE(expected[0], expected[2]);
  const Model both = model_with({0, 1});
  EXPECT_EQ(Server(both, {}).answer_all(requests), expected);
  EXPECT_EQ(Server(both, {.job = {.step_tokens = 50}, .streams = true}, make_simulated())
                .answer_all(requests),
            expected);
}

TEST_P(ServedAdapters, TheLastingCacheGoesByAnAdaptersContents) {
  const TempFolder cache;
  const ServerOptions options{.kv_dir = cache.path()};
  const auto cached = [&](const Model& model, std::optional<int32_t> adapter) {
    return Server(model, options).answer(request_for(adapter)).cached_tokens;
  };
  EXPECT_EQ(cached(model_with({0}), 0), 0);
  EXPECT_EQ(cached(model_with({1}), 0), 0);
  EXPECT_EQ(cached(model_with({1, 0}), 1), 64);
  EXPECT_EQ(cached(model_with({0}), std::nullopt), 0);
  EXPECT_EQ(cached(model_with({}), std::nullopt), 64);
  Json config = read_json_object(adapters_[0].path() / kAdapterConfigName);
  config["lora_alpha"] = 9;
  adapters_[0].write(kAdapterConfigName, config.dump());
  EXPECT_EQ(cached(model_with({0}), 0), 0);
}

}  // namespace
}  // namespace headrace
