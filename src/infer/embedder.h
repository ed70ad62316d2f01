#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "infer/setup.h"
#include "runtime/compute_scope.h"
#include "runtime/encoder_pass.h"

namespace headrace {

// How the rows of a text become one.
enum class Pooling : uint8_t { kMean, kFirst, kMax, kLast };

// Turns texts into vectors, with a model that is an encoder alone. For one thread. After embed()
// has thrown anything but InputError, it can only be destroyed.
class Embedder {
 public:
  // Loads the model. Throws InputError for a bad model, option or budget.
  Embedder(const ServingOptions& options, Pooling pooling, bool normalises);

  const std::string& plan_json() const { return plan_json_; }
  std::string statistics() const;

  // fp32 [texts, width]. A text's vector does not depend on the others.
  std::vector<float> embed(const std::vector<std::vector<TokenId>>& texts);

 private:
  Medium medium_of(const std::vector<TokenId>& text) const;
  Tensor pooled(const Tensor& rows) const;

  Pooling pooling_;
  bool normalises_;
  std::optional<int> threads_;
  std::unique_ptr<Device> device_;
  Model model_;
  ServingSetup setup_;
  Budget ram_;
  Budget vram_;
  std::optional<ModelRuntime> runtime_;
  std::string plan_json_;
  std::atomic<int64_t> tokens_ = 0;
};

}  // namespace headrace
