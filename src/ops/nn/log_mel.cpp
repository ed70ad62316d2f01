#include "ops/nn/log_mel.h"

#include <ATen/ops/reflection_pad1d.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "base/error.h"
#include "ops/linear/product.h"

namespace headrace {
namespace {

constexpr int64_t kWindowSamples = 400;
constexpr int64_t kSpectrum = kWindowSamples / 2 + 1;
constexpr double kDecadesKept = 8;

// Slaney's scale is linear up to this mel, which is 1 kHz, and logarithmic beyond.
constexpr double kKneeMel = 15;
constexpr double kKneeHertz = 1000;

double log_hertz_per_mel() { return std::log(6.4) / 27; }

double hertz_of(double mel) {
  return kKneeHertz *
         (mel < kKneeMel ? mel / kKneeMel : std::exp((mel - kKneeMel) * log_hertz_per_mel()));
}

// fp32 [spectrum, bins]: triangles of equal area.
Tensor mel_filters(int64_t bins) {
  const double top = kKneeMel + std::log(kSampleRate / 2.0 / kKneeHertz) / log_hertz_per_mel();
  const auto corner = [&](int64_t index) {
    return hertz_of(top * static_cast<double>(index) / static_cast<double>(bins + 1));
  };
  const Tensor filters = at::zeros({kSpectrum, bins}, at::kFloat);
  const auto weights = filters.accessor<float, 2>();
  for (int64_t bin = 0; bin < bins; ++bin) {
    const double low = corner(bin);
    const double peak = corner(bin + 1);
    const double high = corner(bin + 2);
    for (int64_t line = 0; line < kSpectrum; ++line) {
      const double hertz = static_cast<double>(line * kSampleRate) / kWindowSamples;
      const double height = std::min((hertz - low) / (peak - low), (high - hertz) / (high - peak));
      weights[line].data()[bin] = static_cast<float>(std::max(height, 0.0) * 2 / (high - low));
    }
  }
  return filters;
}

// fp32 [window, 2 * spectrum]: cosines, and then sines, under a Hann window. At this length the
// product costs about as much as an FFT, whose plan would take a GPU's memory outside the budget.
Tensor fourier_basis() {
  std::array<double, kWindowSamples> cosines{};
  for (int64_t at = 0; at < kWindowSamples; ++at) {
    cosines[at] = std::cos(2 * std::numbers::pi * static_cast<double>(at) / kWindowSamples);
  }
  const Tensor basis = at::zeros({kWindowSamples, 2 * kSpectrum}, at::kFloat);
  auto* to = basis.data_ptr<float>();
  for (int64_t at = 0; at < kWindowSamples; ++at) {
    for (const int64_t phase : {int64_t{0}, kWindowSamples / 4}) {
      for (int64_t line = 0; line < kSpectrum; ++line) {
        *to++ = static_cast<float>((1 - cosines[at]) / 2 *
                                   cosines[(at * line + phase) % kWindowSamples]);
      }
    }
  }
  return basis;
}

}  // namespace

Tensor log_mel(const Tensor& samples, int64_t frames, int64_t bins) {
  HEADRACE_CHECK(frames > 1 && samples.dim() == 1 && samples.numel() <= frames * kFrameSamples,
                 "log_mel: {} samples do not fit {} frames", samples.numel(), frames);
  Tensor padded = samples.new_zeros({1, frames * kFrameSamples});
  padded[0].narrow(0, 0, samples.numel()).copy_(samples);
  padded = at::reflection_pad1d(padded, {kWindowSamples / 2, kWindowSamples / 2})[0];
  // The others hear only the padding.
  const int64_t heard = std::min(frames, (samples.numel() + kWindowSamples) / kFrameSamples + 1);
  const Tensor windows = padded.unfold(0, kWindowSamples, kFrameSamples).narrow(0, 0, heard);
  const Tensor parts = samples.new_empty({heard, 2 * kSpectrum});
  multiply(windows.contiguous(), fourier_basis().to(samples.device()), parts);
  const Tensor power = parts.square_().slice(1, 0, kSpectrum).add(parts.slice(1, kSpectrum));
  const Tensor mel = samples.new_zeros({frames, bins});
  multiply(power, mel_filters(bins).to(samples.device()), mel.narrow(0, 0, heard));
  mel.clamp_min_(1e-10).log10_();
  return mel.clamp_min_(mel.max().sub_(kDecadesKept)).add_(4).div_(4);
}

int64_t log_mel_workspace_bytes(int64_t frames, int64_t bins) {
  return ((frames + 4) * (3 * kFrameSamples + kWindowSamples + 5 * kSpectrum + 2 * bins) +
          2 * kSpectrum * (bins + 2 * kWindowSamples)) *
         4;
}

}  // namespace headrace
