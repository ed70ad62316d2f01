// Times the products with quantised weights beside ATen's in bf16, which on a card is cuBLAS, at
// the shapes of a 70B model. It fails if FP6 is anywhere less than twice as fast.
//
// Usage: gpu_products_bench [DEVICE]. Without a card it rehearses at small sizes, with no target.

#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <fmt/format.h>

#include <map>

#include "base/median.h"
#include "base/system.h"
#include "ops/linear/linear.h"
#include "ops/linear/quantised.h"
#include "ops/open_device.h"

namespace headrace {
namespace {

// Together they are larger than any cache, so each call reads its weights from memory.
constexpr int kCopies = 8;

double seconds_of_each(const Tensor& out, const std::function<void(int)>& multiply_copy) {
  const int calls = kCopies * (out.is_cpu() ? 1 : 16);
  std::vector<double> seconds;
  for (int turn = 0; turn < 5; ++turn) {
    const double start_seconds = now_seconds();
    for (int call = 0; call < calls; ++call) multiply_copy(call % kCopies);
    out[0][0].item<float>();  // Waits for the device.
    seconds.push_back((now_seconds() - start_seconds) / calls);
  }
  return median_of(seconds);
}

// Returns the least of FP6's gains.
double compare_products(c10::Device device, int64_t outputs, int64_t inputs) {
  const Tensor matrix = at::empty({outputs, inputs}, at::kBFloat16).uniform_(-1, 1);
  std::map<WeightFormat, std::vector<Weight>> copies;
  for (const WeightFormat format :
       {WeightFormat::kPlain, WeightFormat::kInt8, WeightFormat::kFp6, WeightFormat::kInt4,
        WeightFormat::kFp8, WeightFormat::kAwq, WeightFormat::kGptq}) {
    Weight weight{matrix};
    if (is_grouped(format)) {
      const Quantisation form{
          format, outputs, inputs, DType::kBF16, {128, has_nibbles(format) ? 1 : 128}};
      weight = {.value = at::empty({bytes_of(form)}, at::kByte).random_(64), .quantised = form};
    } else if (format != WeightFormat::kPlain) {
      weight = {.value = at::empty({quantised_bytes(format, outputs, inputs)}, at::kByte),
                .quantised = {{format, outputs, inputs}}};
      quantise(matrix, format, weight.value);
    }
    copies[format].assign(kCopies, weight);
    for (Weight& copy : copies[format]) copy.value = copy.value.to(device).clone();
  }
  double least = INFINITY;
  for (const int64_t rows : {1, 2, 4, 8, 16}) {
    const Tensor x = matrix.narrow(0, 0, rows).to(device);
    Tensor out = new_rows(x, outputs);
    const double plain = seconds_of_each(
        out, [&](int copy) { at::mm_out(out, x, copies[WeightFormat::kPlain][copy].value.t()); });
    const auto gain = [&](WeightFormat format) {
      return plain /
             seconds_of_each(out, [&](int copy) { linear(x, {copies[format][copy]}, out); });
    };
    const double fp6 = gain(WeightFormat::kFp6);
    fmt::print(
        "{:5} x {:<5} {:2} rows: bf16 {:7.1f} us, int8 {:.2f}x, FP6 {:.2f}x, FP8 {:.2f}x, AWQ "
        "{:.2f}x, GPTQ {:.2f}x\n",
        outputs, inputs, rows, plain * 1e6, gain(WeightFormat::kInt8), fp6,
        gain(WeightFormat::kFp8), gain(WeightFormat::kAwq), gain(WeightFormat::kGptq));
    least = std::min(least, fp6);
  }
  return least;
}

bool meets_target(const std::string& name) {
  const std::unique_ptr<Device> owner = open_device(name);
  const c10::Device device = owner->torch_device();
  const int64_t hidden = device.is_cpu() ? 128 : 8192;
  const double least = std::min({compare_products(device, hidden, hidden),
                                 compare_products(device, hidden * 7 / 2, hidden),
                                 compare_products(device, hidden, hidden * 7 / 2)});
  if (device.is_cpu()) return true;
  fmt::print("FP6 at 2x: {}\n", least >= 2 ? "met" : "MISSED");
  return least >= 2;
}

}  // namespace
}  // namespace headrace

// NOLINTNEXTLINE(bugprone-exception-escape): the runtime prints it, which is enough here.
int main(int count, char** arguments) {
  return headrace::meets_target(count > 1 ? arguments[1] : "cuda") ? 0 : 1;
}
