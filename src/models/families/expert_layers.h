#pragma once

#include "models/blocks/expert_block.h"
#include "models/core/model.h"

// What the families with experts share in reading a config and a checkpoint.
namespace headrace {

inline constexpr int64_t kMaxExperts = 4096;

// Also notes the settings for the router that training does not follow.
RouterShape read_router_shape(const Config& config, int64_t default_experts, int64_t default_chosen,
                              Model& model);

// It is never quantised: it is small, and its errors would send tokens to other experts.
AffineIds add_router(const std::string& name, const ExpertBlock::Spec& spec, bool has_bias,
                     Model& model);

// A matrix of each expert, in the two tensors NAME_blocks and NAME_scales of MXFP4. The biases are
// absent.
std::vector<AffineIds> add_mxfp4_stack(const std::string& name, int64_t experts, int64_t out,
                                       int64_t in, Model& model);

// Each after the layer's prefix.
struct ExpertNames {
  std::string module;  // It holds `gate`, which is the router, and `experts`.
  std::string gate;
  std::string up;
  std::string down;
};

// A layer of SwiGLU experts with a tensor for each matrix, as the Hub's checkpoints have them. It
// also reads the stacks that Transformers 5 holds in memory, and saves if asked to.
std::unique_ptr<const Block> make_swiglu_experts(ExpertBlock::Spec spec, const std::string& prefix,
                                                 const ExpertNames& names, int64_t inner,
                                                 Model& model);

}  // namespace headrace
