// Times the products and the attention of one SmolLM2-135M layer and of its head, each as a share
// of the multiply-add peak measured just before and after it.
//
// Usage: kernels_bench [bf16|fp32] [PART OF A NAME]

#include "kernels/cpu/kernels.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <functional>

#include "base/random.h"
#include "base/region.h"
#include "base/system.h"

namespace headrace::cpu {
namespace {

constexpr int64_t kTokens = 2048;
constexpr int64_t kHidden = 576;
constexpr int64_t kHeadDim = 64;

class Bench {
 public:
  Bench(DType dtype, std::string filter) : dtype_(dtype), filter_(std::move(filter)) {}

  void projection(const std::string& name, int64_t rows, int64_t in, int64_t out) {
    const Matrix x = random(rows, in, dtype_);
    const Matrix weight = random(out, in, dtype_);
    const Matrix y = random(rows, out, dtype_);
    const Matrix d_x = random(rows, in, DType::kF32);
    const Matrix sink = random(out, in, DType::kF32);
    const double operations = 2.0 * static_cast<double>(rows * in * out);
    time(name + " forward", operations, [&] { kernels_.gemm({x, transposed(weight), y}); });
    time(name + " input gradient", operations,
         [&] { kernels_.gemm({y, weight, d_x, {}, {}, d_x}); });
    time(name + " weight gradient", operations,
         [&] { kernels_.gemm({transposed(y), x, sink, sink, {}, sink}); });
  }

  void attention(int64_t length, bool is_causal = true) {
    constexpr int64_t kHeads = kHidden / kHeadDim;
    const auto queries = [&] { return random(kTokens, kHidden, dtype_); };
    const auto keys = [&] { return random(kTokens, kHidden / 3, dtype_); };
    std::vector<int64_t> starts;
    for (int64_t start = 0; start <= kTokens; start += length) starts.push_back(start);
    const AttentionArgs args{
        queries(), keys(),   keys(), queries(), random(kTokens, kHeads, DType::kF32),
        starts,    kHeadDim, 0,      0.125F,    starts,
        is_causal};
    const AttentionGradients gradients{
        queries(), queries(), keys(), keys(),
        static_cast<float*>(random(kTokens, 2 * kHidden, DType::kF32).data)};
    // Of one product, if it is causal over half. The forward pass has two, and the backward pass
    // five.
    const auto operations = static_cast<double>(kTokens * length * kHidden * (is_causal ? 1 : 2));
    const char* kind = is_causal ? "attention" : "unmasked";
    time(fmt::format("{} {} forward", kind, length), 2 * operations,
         [&] { kernels_.attention(args); });
    time(fmt::format("{} {} backward", kind, length), 5 * operations,
         [&] { kernels_.attention_backward(args, gradients); });
  }

 private:
  static Matrix transposed(const Matrix& m) {
    return {m.data, m.dtype, m.cols, m.rows, 1, m.row_stride};
  }

  static double seconds_of(const std::function<void()>& body) {
    const double start_seconds = now_seconds();
    body();
    return now_seconds() - start_seconds;
  }

  Matrix random(int64_t rows, int64_t cols, DType dtype) {
    void* data = regions_.emplace_back(map_host_memory(rows * cols * size_of(dtype))).get();
    for (int64_t i = 0; i < rows * cols; ++i) {
      const float value = static_cast<float>(random_bits(regions_.size(), i)) * 0x1p-64F - 0.5F;
      if (dtype == DType::kF32) {
        static_cast<float*>(data)[i] = value;
      } else {
        static_cast<uint16_t*>(data)[i] = std::bit_cast<uint32_t>(value) >> 16;
      }
    }
    return {data, dtype, rows, cols, cols};
  }

  double peak() const {
    double operations = 0;
    const double seconds =
        seconds_of([&] { operations = kernels_.spin_multiply_add(dtype_, 50'000); });
    return operations / seconds;
  }

  void time(const std::string& name, double operations, const std::function<void()>& body) const {
    if (name.find(filter_) == std::string::npos) return;
    const double peak_before = peak();
    std::vector<double> seconds;
    for (double total = 0; total < 0.4 || seconds.size() < 3;) {
      total += seconds.emplace_back(seconds_of(body));
    }
    std::ranges::sort(seconds);
    const double rate = operations / seconds[seconds.size() / 2];
    fmt::print("{:<28}{:6.0f} GFLOP/s {:4.0f}% of peak\n", name, rate / 1e9,
               100 * rate / std::max(peak_before, peak()));
  }

  const Kernels& kernels_ = *supported_kernels().front();
  DType dtype_;
  std::string filter_;
  std::vector<Region> regions_;
};

void run(std::span<char*> arguments) {
  const bool fp32 = !arguments.empty() && std::string(arguments[0]) == "fp32";
  Bench bench(fp32 ? DType::kF32 : DType::kBF16, arguments.size() > 1 ? arguments[1] : "");
  bench.projection("query", kTokens, kHidden, kHidden);
  bench.projection("key", kTokens, kHidden, 192);
  bench.projection("up", kTokens, kHidden, 1536);
  bench.projection("down", kTokens, 1536, kHidden);
  bench.projection("head", 512, kHidden, 49152);
  bench.attention(128);
  bench.attention(512);
  bench.attention(1024, false);
}

}  // namespace
}  // namespace headrace::cpu

// NOLINTNEXTLINE(bugprone-exception-escape): the runtime prints it, which is enough here.
int main(int count, char** arguments) { headrace::cpu::run({arguments + 1, arguments + count}); }
