#pragma once

#include "models/core/stage.h"

namespace headrace {

// An encoder's first stage, which turns the content of media into rows.
//
// An image's rows are its patches, line by line, each as [colour, y, x]. A row of sound is the
// log-mel features of two frames.
class MediaInput final : public Block {
 public:
  struct Spec {
    Geometry geometry;
    int64_t mel_bins = 0;     // For sound.
    bool is_centred = false;  // Pixels are then doubled, less one.
  };

  explicit MediaInput(const Spec& spec)
      : Block(spec.mel_bins > 0 ? "log-mel" : "patches", {}), spec_(spec) {}

  int64_t width() const {
    return spec_.mel_bins > 0 ? 2 * spec_.mel_bins
                              : 3 * spec_.geometry.patch * spec_.geometry.patch;
  }

  bool has_input() const override { return false; }
  int64_t workspace_bytes(int64_t tokens, const Method& method) const override;
  BlockWork work(const Rows& rows) const override {
    return {Work::sweep(32 * rows.tokens * width())};
  }

  void forward(const Operands& in, const Tensor& output) const override;
  void backward(const Operands& /*in*/, const Tensor& /*d_hidden*/) const override {}

 private:
  void cut_patches(const Medium& medium, const Tensor& bytes, const Tensor& out) const;

  Spec spec_;
};

}  // namespace headrace
