#include "ops/kernel_choice.h"
#include "ops/linear/linear.h"
#include "ops/linear/quantised.h"
#include "ops/selfcheck/arguments.h"

namespace headrace {
namespace {

Quantisation random_form(Arguments& make, WeightFormat format) {
  const bool nibbles = has_nibbles(format);
  const bool is_gptq = nibbles && !packs_outputs(format);
  const int64_t out = round_up(make.width(), nibbles ? 8 : 1);
  const int64_t in = round_up(make.width() * make.between(1, 3), 8);
  return {format,
          out,
          in,
          make.dtype(),
          {.depth = std::array{32, 64, 96, 128, 256}[make.between(0, 4)],
           .rows = nibbles ? 1 : std::array{1, 24, 128}[make.between(0, 2)],
           .scale_type = static_cast<DType>(make.between(nibbles ? 1 : 0, 2)),
           .zero_offset = static_cast<ZeroOffset>(is_gptq ? make.between(0, 2) : 0),
           .is_reordered = is_gptq && make.flip()}};
}

// Every code but FP8's NaN, and scales that are powers of two. `order` lists the inputs by group.
Tensor random_prequantised(Arguments& make, const Quantisation& form,
                           std::span<const int64_t> order) {
  const Grouping& grouping = form.grouping;
  const GroupedParts parts = parts_of(form);
  Tensor bytes = make.bytes(parts.end, 0xff);
  auto* data = bytes.data_ptr<uint8_t>();
  for (uint8_t& code : std::span(data, has_nibbles(form.format) ? 0 : parts.zeros)) {
    if ((code & 0x7f) == 0x7f) --code;
  }
  for (int64_t place = 0; grouping.is_reordered && place < form.cols; ++place) {
    const auto group = static_cast<int32_t>(place / grouping.depth);
    std::memcpy(data + parts.order + 4 * order[place], &group, 4);
  }
  const Tensor scales = bytes.slice(0, parts.scales).view(scalar_type(grouping.scale_type));
  scales.copy_(make.bytes(scales.numel(), 3).exp2().div_(64));
  return bytes;
}

}  // namespace

// int8 holds the input exactly, so every way to multiply has the same result.
Results try_grouped(Arguments& make) {
  Results results;
  for (const WeightFormat format : formats_in({Storage::kBlocks, Storage::kNibbles})) {
    const Quantisation form = random_form(make, format);
    std::vector<int64_t> order(form.cols);
    std::iota(order.begin(), order.end(), 0);
    for (int64_t i = 1; form.grouping.is_reordered && i < form.cols; ++i) {
      std::swap(order[i], order[make.between(0, i)]);
    }
    for (auto group = order.begin(); group != order.end();) {
      const auto end = group + std::min<int64_t>(form.grouping.depth, order.end() - group);
      std::sort(std::exchange(group, end), end);
    }
    const Tensor bytes = random_prequantised(make, form, order);
    Affine affine{{.value = bytes.to(make.device()), .quantised = form},
                  {make.flip() ? make.vector(form.rows) : Tensor()}};
    results.push_back(widened(affine.weight));
    const auto multiply_rows = [&](int64_t count) {
      const Tensor x = make.matrix(count, form.cols).mul_(60).round_();
      for (int64_t at = 0; at < form.cols; at += kGroupDepth) x.select(1, order[at]).fill_(127);
      const Tensor y = make.matrix(count, form.rows, make.flip() ? DType::kF32 : make.dtype());
      linear(x.div_(1024), affine, results.emplace_back(y), make.flip() ? y : Tensor());
    };
    multiply_rows(make.flip() ? 1 : make.size());
    if (make.device().is_cpu() && kernels_in_use() != nullptr && make.dtype() == DType::kBF16) {
      Quantisation packed = form;
      packed.grouping.is_packed = true;
      affine.weight = {.value = bytes.new_empty({bytes_of(packed)}), .quantised = packed};
      affine.weight.value.narrow(0, 0, bytes.numel()).copy_(bytes);
      pack_groups(affine.weight);
    }
    multiply_rows(1);
    multiply_rows(make.size());
  }
  return results;
}

}  // namespace headrace
