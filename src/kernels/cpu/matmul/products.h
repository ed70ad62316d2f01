#pragma once

#include <memory>

#include "kernels/cpu/matmul/few_rows.h"
#include "kernels/cpu/matmul/quantised_product.h"

// Which multiplier a product gets.
namespace headrace::cpu::HEADRACE_ISA {

inline bool has_few_rows(const GemmArgs& args) {
  return args.a.rows <= kFewRows && args.a.col_stride == 1 &&
         (args.b_in_panels || has_columns_of_words(args.b));
}

inline std::unique_ptr<Multiplier> multiplier_for(const GemmArgs& args) {
  return with_type(args.a.dtype, [&]<class T>(T) -> std::unique_ptr<Multiplier> {
    return std::make_unique<FewRows<T>>(args);
  });
}

inline std::unique_ptr<Multiplier> multiplier_for(const QuantisedProductArgs& args) {
  if (has_nibbles(args.weights.format)) return std::make_unique<NibbleMultiplier>(args.weights);
  if (is_grouped(args.weights.format)) return std::make_unique<Fp8Multiplier>(args.weights);
  return std::make_unique<ByteMultiplier>(args);
}

inline void multiply_together(std::span<const GemmArgs> plain,
                              std::span<const QuantisedProductArgs> quantised) {
  std::vector<std::unique_ptr<Multiplier>> multipliers;
  multipliers.reserve(plain.size() + quantised.size());
  ProductJob job(multipliers.capacity());
  const auto add = [&](const auto& args) {
    job.add(*multipliers.emplace_back(multiplier_for(args)), args.a,
            {args.out, args.addend, args.bias});
  };
  std::ranges::for_each(plain, add);
  std::ranges::for_each(quantised, add);
  job.run();
}

inline void multiply_matrices(const GemmArgs& args) {
  has_few_rows(args) ? multiply_together({&args, 1}, {}) : gemm(args);
}

inline void multiply_quantised(const QuantisedProductArgs& args) {
  multiply_together({}, {&args, 1});
}

}  // namespace headrace::cpu::HEADRACE_ISA
