#pragma once

#include "models/core/model.h"

// Pre-quantised checkpoints in FP8, AWQ and GPTQ, as a recipe over whatever family was built. A
// quantised matrix stays one parameter, whose source joins its codes, zeros and scales. So no
// stage, adapter or plan knows of the tensors beside it.
namespace headrace {

// Gives the format to the matrices that "quantization_config" names. Throws InputError for a
// setting or a size that is not supported.
void apply_prequantised(const Config& config, Model& model);

// Whether some of them belong to such a matrix.
bool has_prequantised(const StoredTensors& tensors);

// Takes the quantised matrices' tensors out of `tensors`. The files have the last word on which
// those are, as writers differ in what their lists of modules mean. Throws InputError if a tensor
// is missing or does not fit.
void attach_prequantised(Model& model, StoredTensors& tensors, const std::string& source);

}  // namespace headrace
