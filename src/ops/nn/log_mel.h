#pragma once

#include "ops/tensor.h"

// Whisper's features of sound.
namespace headrace {

inline constexpr int64_t kSampleRate = 16000;
inline constexpr int64_t kFrameSamples = 160;

// From fp32 samples to fp32 [frames, bins]. Zeros pad the samples to that many frames.
Tensor log_mel(const Tensor& samples, int64_t frames, int64_t bins);
int64_t log_mel_workspace_bytes(int64_t frames, int64_t bins);

}  // namespace headrace
