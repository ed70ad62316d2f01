#pragma once

#include "kernels/cpu/matmul/driver.h"
#include "kernels/cpu/matmul/grouped_tile.h"

// The multipliers for the weights of pre-quantised checkpoints. Weights that lie as in their file
// are packed on the way, a run at a time, and so give the bits that packed ones do.
namespace headrace::cpu::HEADRACE_ISA {

class GroupedMultiplier : public Multiplier {
 protected:
  static constexpr int64_t kRunDepth = 512;
  static constexpr int64_t kLeadBytes = 2048;

  struct Scratch {
    float left[kBandRows * kRunDepth];
    float expanded[kMaxPanels * kMaxPackedDepth * kPanelColumns];
    float sums[kPanelColumns * kMaxPanels * kRowTileHeight];
    uint8_t packed[kBlockPanels][(kRunDepth / 4 + kRunDepth / kGroupDepth + 1) * kLineBytes];
  };
  static_assert(sizeof(Scratch) <= kThreadScratchBytes && kBlockPanels <= kMaxTaskPanels);

  GroupedMultiplier(const QuantisedMatrix& weights, int64_t rows, int64_t bytes)
      : Multiplier(rows, bytes), weights_(weights) {}

  static Scratch& scratch() { return *reinterpret_cast<Scratch*>(thread_scratch()); }

  // Wide tasks share more, but each thread needs several, so that all end together.
  Tasking tasking_for(const Grid& grid, int64_t panels_for_one_row) const {
    const int64_t most = is_packed_ && grid.rows == 1 ? panels_for_one_row : kBlockPanels;
    const int64_t share = grid.panels * grid.bands / (int64_t{is_packed_ ? 4 : 1} * thread_count());
    const auto fewer = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(share) | 1));
    return {share >= most ? most : fewer, is_packed_, packing_.slabs, kRunDepth / packing_.depth};
  }

  SlabRun slabs_of(const Run& run) const {
    if (is_packed_) {
      const uint8_t* start =
          weights_.data + run.first_panel * packing_.panel_bytes + run.first * packing_.slab_bytes;
      const int64_t stride = run.panel_step * packing_.panel_bytes;
      return {start, stride, run.depth, packing_.depth, start + kLeadBytes, kLineBytes};
    }
    auto& packed = scratch().packed;
    BlockPacker(weights_, order(), run.first_panel, run.panels)
        .pack(run.first, run.depth, packed[0], sizeof(packed[0]));
    return {packed[0], sizeof(packed[0]), run.depth, packing_.depth};
  }

  // The inputs by group, or null if they are in order.
  const int32_t* order() const {
    if (!weights_.grouping.is_reordered) return nullptr;
    return is_packed_ ? reinterpret_cast<const int32_t*>(weights_.data + packing_.order)
                      : sorted_.data();
  }

  const QuantisedMatrix& weights_;
  const bool is_packed_ = weights_.grouping.is_packed;
  const Packing packing_{weights_};

 private:
  const std::vector<int32_t> sorted_ = is_packed_ ? std::vector<int32_t>() : sort_inputs(weights_);
};

class NibbleMultiplier final : public GroupedMultiplier {
 public:
  explicit NibbleMultiplier(const QuantisedMatrix& weights)
      : GroupedMultiplier(
            weights, kByteTileRows,
            round_up(weights.cols, kMaxPackedDepth) / kGroupDepth * int64_t{sizeof(NibbleGroup)}) {
    with_byte_sum(false, [&]<ByteSum Sum>() { tile_ = multiply_nibble_panels<Sum>; });
  }

  Tasking choose(const Grid& grid) const override {
    Tasking tasking = tasking_for(grid, kNibbleRowPanels);
    if (is_packed_ && grid.tiles.count() == 1) tasking.run_depth = tasking.depth;
    return tasking;
  }

  void prepare(const Grid& grid, int64_t row_tile, int64_t row, int64_t rows) const override {
    const int32_t* places = order();
    const Bf16* from = grid.input<Bf16>(row_tile, row);
    NibbleGroup* to = grid.prepared<NibbleGroup>(row_tile) + row;
    for (int64_t at = 0; at < packing_.slabs * packing_.depth; at += kGroupDepth, to += rows) {
      const int64_t count = std::min(grid.a.cols - at, kGroupDepth);
      Bf16 sorted[kGroupDepth];
      for (int64_t i = 0; places != nullptr && i < count; ++i) sorted[i] = from[places[at + i]];
      round_for_nibbles(places != nullptr ? sorted : from + at, count,
                        (at & (packing_.depth - 1)) == 0 ? 0 : to[-rows].sum, *to);
    }
  }

  // Several row tiles each fetch a share of the next run.
  void multiply(const Run& run) const override {
    SlabRun slabs = slabs_of(run);
    const int64_t shares = run.end - run.begin;
    const int64_t bytes = run.depth * packing_.slab_bytes;
    for (int64_t row_tile = run.begin; row_tile < run.end; ++row_tile) {
      if (is_packed_ && shares > 1) {
        slabs.ahead = slabs.panels + bytes + bytes * (row_tile - run.begin) / shares;
        slabs.ahead_step = ceil_div(kLineBytes, shares);
      }
      const int64_t rows = run.rows_of(row_tile);
      const NibbleGroup* left = run.grid.prepared<NibbleGroup>(row_tile) +
                                run.first * packing_.depth / kGroupDepth * rows;
      tile_(slabs, rows, run.panels, left, run.totals_of(row_tile));
      run.finish(row_tile);
    }
  }

 private:
  void (*tile_)(const SlabRun&, int64_t rows, int64_t panels, const NibbleGroup*, float*) = nullptr;
};

// Each run widens its own part of the inputs.
class Fp8Multiplier final : public GroupedMultiplier {
 public:
  explicit Fp8Multiplier(const QuantisedMatrix& weights)
      : GroupedMultiplier(weights, kRowTileHeight, 0) {}

  Tasking choose(const Grid& grid) const override { return tasking_for(grid, kMaxPanels); }

  void multiply(const Run& run) const override {
    const SlabRun slabs = slabs_of(run);
    Scratch& own = scratch();
    auto* left = reinterpret_cast<Fp8Element*>(own.left);
    auto* expanded = reinterpret_cast<Fp8Element*>(own.expanded);
    widen_inputs(run, left);
    for (int64_t panel = 0; panel < run.panels; panel += kMaxPanels) {
      const int64_t panels = std::min<int64_t>(kMaxPanels, run.panels - panel);
      if (run.grid.rows == 1) {
        static constexpr std::array kTiles = {multiply_fp8_row<1>, multiply_fp8_row<2>,
                                              multiply_fp8_row<3>};
        kTiles[panels - 1](slabs.from_panel(panel), own.left, run.totals + panel * kPanelColumns);
        continue;
      }
      for (int64_t slab = 0; slab < run.depth; ++slab) {
        const uint8_t* header = slabs.from_panel(panel).panels + slab * packing_.slab_bytes;
        const int64_t values = slabs.depth * kPanelColumns;
        for (int64_t s = 0; s < panels; ++s) {
          const uint8_t* codes = header + s * slabs.panel_stride;
          expand_fp8(codes, slabs.depth, codes + kLeadBytes,
                     reinterpret_cast<float*>(expanded + s * values));
        }
        for (int64_t row_tile = run.begin; row_tile < run.end; ++row_tile) {
          const int64_t rows = run.rows_of(row_tile);
          const int64_t place = run.place_of(row_tile);
          multiply_panels<Fp8Element>({left + (place * run.depth + slab * rows) * slabs.depth,
                                       expanded, values, slabs.depth, own.sums},
                                      rows, panels);
          add_scaled(own.sums, header, slabs.panel_stride, panels, rows,
                     run.totals + (place * run.panels + panel * rows) * kPanelColumns);
        }
      }
    }
    for (int64_t row_tile = run.begin; row_tile < run.end; ++row_tile) run.finish(row_tile);
  }

 private:
  void widen_inputs(const Run& run, Fp8Element* band) const {
    const int64_t first = run.first * packing_.depth;
    const int64_t depth = run.depth * packing_.depth;
    const int64_t present = std::min(depth, weights_.cols - first);
    if (present < depth) std::fill_n(band, run.place_of(run.end) * depth, Fp8Element{0});
    for (int64_t row_tile = run.begin; row_tile < run.end; ++row_tile) {
      Fp8Element* left = band + run.place_of(row_tile) * depth;
      for (int64_t row = 0, rows = run.rows_of(row_tile); row < rows; ++row) {
        const Bf16* from = run.grid.input<Bf16>(row_tile, row) + first;
        for_each_vector(present, [&](int64_t at, int64_t count) {
          const int64_t lane = at & (kPanelColumns - 1);
          store(left + (at - lane) * rows + row * kPanelColumns + lane, load(from + at, count));
        });
      }
    }
  }
};

}  // namespace headrace::cpu::HEADRACE_ISA
