#pragma once

#include "ops/open_device.h"
#include "support/session.h"

namespace headrace {

// These sizes take flash attention and the kernels' wide accesses, which kTinyConfigs do not.
inline constexpr const char* kAlignedConfig =
    R"({"model_type": "qwen2", "vocab_size": 304, "hidden_size": 64, "intermediate_size": 168,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
        "use_sliding_window": true, "sliding_window": 21, "max_window_layers": 1})";

// Skips without a card, unless HEADRACE_NEED_GPU is set. A kernel that fails its self-check
// runs its reference, so it fails the tests of the kernels alone, and the others still tell.
class OnCard : public testing::Test {
 protected:
  void SetUp() override {
    try {
      open_device("cuda");
    } catch (const InputError& error) {
      ASSERT_EQ(std::getenv("HEADRACE_NEED_GPU"), nullptr) << error.what();
      GTEST_SKIP() << "needs a GPU: " << error.what();
    }
  }

  static Session scattered(const Model& model, const StateFormat& format, Dice& dice,
                           const Origin& origin = {}, const char* objective = "sft") {
    const StepShape shape{format, kExamples * kLongest, kLongest, 150,
                          !make_objective({objective})->needs().references};
    return {model, scatter(model, shape, true, dice), open_device("cuda"), origin, objective};
  }

  const c10::Device card_{c10::kCUDA, 0};
  TempFolder folder_;
};

}  // namespace headrace
