#include "models/blocks/media_input.h"

#include <algorithm>
#include <utility>

#include "ops/nn/log_mel.h"

namespace headrace {

// The content itself is among them.
int64_t MediaInput::workspace_bytes(int64_t tokens, const Method& /*method*/) const {
  const int64_t rows = std::min(tokens, spec_.geometry.max_rows);
  if (spec_.mel_bins == 0) return rows * width() * 6;
  return rows * spec_.geometry.patch * 4 + log_mel_workspace_bytes(2 * rows, spec_.mel_bins);
}

void MediaInput::cut_patches(const Medium& medium, const Tensor& bytes, const Tensor& out) const {
  const int64_t patch = spec_.geometry.patch;
  const Tensor values = bytes.view({medium.height, medium.width, 3})
                            .unfold(0, patch, patch)
                            .unfold(1, patch, patch)
                            .to(at::kFloat, false, false, at::MemoryFormat::Contiguous);
  for (int64_t colour = 0; colour < 3; ++colour) {
    values.select(2, colour).div_(255).sub_(medium.mean[colour]).div_(medium.deviation[colour]);
  }
  if (spec_.is_centred) values.sub_(0.5).mul_(2);
  out.narrow(0, 0, spec_.geometry.extra_rows).zero_();
  out.slice(0, spec_.geometry.extra_rows).copy_(values.view({-1, width()}));
}

void MediaInput::forward(const Operands& in, const Tensor& output) const {
  int64_t first = 0;
  for (const Medium& medium : in.context.media()) {
    const MediumContent content = in.context.content_of(medium);
    // It is only read.
    auto* data = reinterpret_cast<std::byte*>(const_cast<char*>(content->data()));
    const Tensor bytes =
        view_memory(data, medium.content_bytes(), at::kByte, c10::kCPU).to(output.device());
    const Tensor out = output.narrow(0, std::exchange(first, first + medium.rows), medium.rows);
    if (spec_.mel_bins == 0) {
      cut_patches(medium, bytes, out);
    } else {
      out.copy_(log_mel(bytes.view(at::kFloat), 2 * medium.rows, spec_.mel_bins).view_as(out));
    }
  }
}

}  // namespace headrace
