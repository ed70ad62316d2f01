#pragma once

#include "kernels/cpu/matmul/gemm.h"
#include "kernels/cpu/matmul/grouped_tile.h"

// A product with the weights of a pre-quantised checkpoint, for any number of rows. A task takes a
// band of rows past a few panels. Weights that lie as in their file are packed on the way, a part
// of their depth at a time, and so give the bits that packed ones do.
namespace headrace::cpu::HEADRACE_ISA {

class GroupedProduct {
 public:
  static int64_t most_rows(const QuantisedMatrix& weights) {
    if (!has_nibbles(weights.format)) return INT32_MAX;
    const int64_t groups = round_up(weights.cols, kMaxPackedDepth) / kGroupDepth;
    return kSharedScratchBytes / (groups * int64_t{sizeof(NibbleGroup)});
  }

  GroupedProduct(const QuantisedProductArgs& args, const int32_t* order, int64_t first_row,
                 int64_t rows)
      : args_(args), order_(order), first_row_(first_row), rows_(rows) {}

  void run() const {
    if (nibbles_)
      parallel_for(row_tiles_.count(), [&](int64_t row_tile) { round_row_tile(row_tile); });
    parallel_for(bands_ * tasks_, [&](int64_t task) { multiply(task / tasks_, task % tasks_); });
  }

 private:
  static constexpr int64_t kBandRows = 96;
  static constexpr int64_t kRunDepth = 512;
  static constexpr int64_t kLeadBytes = 2048;
  static constexpr int64_t kTaskColumns = kBlockPanels * kPanelColumns;

  struct Scratch {
    float totals[kBandRows * kTaskColumns];
    float left[kBandRows * kRunDepth];
    float expanded[kMaxPanels * kMaxPackedDepth * kPanelColumns];
    float sums[kPanelColumns * kMaxPanels * kRowTileHeight];
    uint8_t packed[kBlockPanels][(kRunDepth / 4 + kRunDepth / kGroupDepth + 1) * kLineBytes];
  };
  static_assert(sizeof(Scratch) <= kThreadScratchBytes);

  // What a task works on.
  struct Band {
    int64_t begin, end;  // Panes.
    int64_t panels;
    Scratch& scratch;
  };

  // Wide tasks share more, but each thread needs several, so that all end together.
  int64_t choose_width() const {
    const int64_t for_one_row = nibbles_ ? kNibbleRowPanels : kMaxPanels;
    const int64_t most = is_packed_ && rows_ == 1 ? for_one_row : kBlockPanels;
    const int64_t share = panels_ * bands_ / (int64_t{is_packed_ ? 4 : 1} * thread_count());
    if (share >= most) return most;
    return static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(share) | 1));
  }

  NibbleGroup* rounded(int64_t row_tile, int64_t slab) const {
    const int64_t groups = packing_.depth / kGroupDepth;
    return rounded_ +
           (row_tiles_.first_row(row_tile) * packing_.slabs + slab * row_tiles_.rows(row_tile)) *
               groups;
  }

  int64_t column_of(int64_t task, int64_t panel) const {
    return (task * task_step_ + panel * panel_step_) * kPanelColumns;
  }

  // Where a row tile starts among the rows of its band.
  int64_t place_of(const Band& band, int64_t row_tile) const {
    return row_tiles_.first_row(row_tile) - row_tiles_.first_row(band.begin);
  }

  float* totals_of(const Band& band, int64_t row_tile) const {
    return band.scratch.totals + place_of(band, row_tile) * band.panels * kPanelColumns;
  }

  const Bf16* input(int64_t row_tile, int64_t row) const {
    return row_of<Bf16>(args_.a, first_row_ + row_tiles_.first_row(row_tile) + row);
  }

  void round_row_tile(int64_t row_tile) const {
    const int64_t rows = row_tiles_.rows(row_tile);
    for (int64_t row = 0; row < rows; ++row) {
      const Bf16* from = input(row_tile, row);
      NibbleGroup* to = rounded(row_tile, 0) + row;
      for (int64_t at = 0; at < packing_.slabs * packing_.depth; at += kGroupDepth, to += rows) {
        const int64_t count = std::min(args_.a.cols - at, kGroupDepth);
        Bf16 sorted[kGroupDepth];
        for (int64_t i = 0; order_ != nullptr && i < count; ++i) sorted[i] = from[order_[at + i]];
        round_for_nibbles(order_ != nullptr ? sorted : from + at, count,
                          (at & (packing_.depth - 1)) == 0 ? 0 : to[-rows].sum, *to);
      }
    }
  }

  // Several row tiles each fetch a share of the next run.
  void multiply_nibbles(const Band& band, SlabRun run, int64_t first_slab) const {
    const NibbleTiles& tiles = nibble_tiles();
    const int64_t shares = band.end - band.begin;
    const int64_t bytes = run.slabs * packing_.slab_bytes;
    for (int64_t row_tile = band.begin; row_tile < band.end; ++row_tile) {
      if (is_packed_ && shares > 1) {
        run.ahead = run.panels + bytes + bytes * (row_tile - band.begin) / shares;
        run.ahead_step = ceil_div(kLineBytes, shares);
      }
      tiles[row_tiles_.rows(row_tile) - 1](run, band.panels, rounded(row_tile, first_slab),
                                           totals_of(band, row_tile));
    }
  }

  void multiply_fp8(const Band& band, const SlabRun& run, int64_t first_slab) const {
    const int64_t first = first_slab * run.depth;
    const int64_t depth = run.slabs * run.depth;
    const auto left_of = [&](int64_t row_tile) {
      return band.scratch.left + place_of(band, row_tile) * depth;
    };
    const int64_t present = std::min(depth, args_.a.cols - first);
    if (present < depth) std::fill(left_of(band.begin), left_of(band.end), 0.0F);
    for (int64_t row_tile = band.begin; row_tile < band.end; ++row_tile) {
      float* left = left_of(row_tile);
      for (int64_t row = 0, rows = row_tiles_.rows(row_tile); row < rows; ++row) {
        const Bf16* from = input(row_tile, row) + first;
        for_each_vector(present, [&](int64_t at, int64_t count) {
          const int64_t lane = at & (kPanelColumns - 1);
          store(left + (at - lane) * rows + row * kPanelColumns + lane, load(from + at, count));
        });
      }
    }
    for (int64_t panel = 0; panel < band.panels; panel += kMaxPanels) {
      const int64_t panels = std::min<int64_t>(kMaxPanels, band.panels - panel);
      const SlabRun own = run.from_panel(panel);
      if (rows_ == 1) {
        static constexpr std::array kTiles = {multiply_fp8_row<1>, multiply_fp8_row<2>,
                                              multiply_fp8_row<3>};
        kTiles[panels - 1](own, band.scratch.left, band.scratch.totals + panel * kPanelColumns);
        continue;
      }
      for (int64_t slab = 0; slab < run.slabs; ++slab) {
        const uint8_t* header = own.panels + slab * packing_.slab_bytes;
        const int64_t values = run.depth * kPanelColumns;
        for (int64_t s = 0; s < panels; ++s) {
          const uint8_t* codes = header + s * run.panel_stride;
          expand_fp8(codes, run.depth, codes + kLeadBytes, band.scratch.expanded + s * values);
        }
        for (int64_t row_tile = band.begin; row_tile < band.end; ++row_tile) {
          const int64_t rows = row_tiles_.rows(row_tile);
          multiply_panels<float>({left_of(row_tile) + slab * run.depth * rows,
                                  band.scratch.expanded, values, run.depth, band.scratch.sums},
                                 rows, panels);
          add_scaled(band.scratch.sums, header, run.panel_stride, panels, rows,
                     totals_of(band, row_tile) + panel * rows * kPanelColumns);
        }
      }
    }
  }

  void multiply(int64_t band_index, int64_t task) const {
    const int64_t first_panel = task * task_step_;
    const Band band{row_tiles_.count() * band_index / bands_,
                    row_tiles_.count() * (band_index + 1) / bands_,
                    std::min(width_, ceil_div(panels_ - first_panel, panel_step_)),
                    *reinterpret_cast<Scratch*>(thread_scratch())};
    std::fill(band.scratch.totals, totals_of(band, band.end), 0.0F);
    const Epilogue epilogue{args_.out, args_.addend, args_.bias};
    for (int64_t panel = 0; rows_ == 1 && panel < band.panels; ++panel) {
      // Another core has had these lines last.
      for (const Matrix* row : {&args_.out, &args_.addend, &args_.bias}) {
        if (row->data == nullptr) continue;
        __builtin_prefetch(
            static_cast<char*>(row->data) + column_of(task, panel) * size_of(row->dtype), 1);
      }
    }
    const bool in_one_run = is_packed_ && nibbles_ && row_tiles_.count() == 1;
    const int64_t step = in_one_run ? packing_.slabs : kRunDepth / packing_.depth;
    for (int64_t first = 0; first < packing_.slabs; first += step) {
      const int64_t slabs = std::min(step, packing_.slabs - first);
      SlabRun run{band.scratch.packed[0], sizeof(band.scratch.packed[0]), slabs, packing_.depth};
      if (is_packed_) {
        const uint8_t* start =
            args_.weights.data + first_panel * packing_.panel_bytes + first * packing_.slab_bytes;
        run = {start,
               panel_step_ * packing_.panel_bytes,
               slabs,
               packing_.depth,
               start + kLeadBytes,
               kLineBytes};
      } else {
        BlockPacker(args_.weights, order_, first_panel, band.panels)
            .pack(first, slabs, band.scratch.packed[0], run.panel_stride);
      }
      nibbles_ ? multiply_nibbles(band, run, first) : multiply_fp8(band, run, first);
    }
    for (int64_t row_tile = band.begin; row_tile < band.end; ++row_tile) {
      const int64_t rows = row_tiles_.rows(row_tile);
      float* total = totals_of(band, row_tile);
      for (int64_t panel = 0; panel < band.panels; ++panel, total += rows * kPanelColumns) {
        const int64_t col = column_of(task, panel);
        const Corner corner{first_row_ + row_tiles_.first_row(row_tile), rows, col,
                            std::min(kPanelColumns, args_.out.cols - col)};
        epilogue.add<kPanelColumns>(total, corner);
        epilogue.write<kPanelColumns>(total, corner);
      }
    }
  }

  const QuantisedProductArgs& args_;
  const int32_t* order_;
  const int64_t first_row_;
  const int64_t rows_;
  const bool nibbles_ = has_nibbles(args_.weights.format);
  const bool is_packed_ = args_.weights.grouping.is_packed;
  const Packing packing_{args_.weights};
  const int64_t row_tile_rows_ = nibbles_ ? kNibbleTileRows : kRowTileHeight;
  const RowTiles row_tiles_{rows_, row_tile_rows_};
  const int64_t panels_ = ceil_div(args_.out.cols, kPanelColumns);
  const int64_t bands_ = ceil_div(row_tiles_.count(), kBandRows / row_tile_rows_);
  const int64_t width_ = choose_width();
  const int64_t tasks_ = ceil_div(panels_, width_);
  // A task's packed panels are far apart, and each runs on into one of the next task's. So a thread
  // reads a few long streams.
  const int64_t task_step_ = is_packed_ ? 1 : width_;
  const int64_t panel_step_ = is_packed_ ? tasks_ : 1;
  NibbleGroup* const rounded_ = reinterpret_cast<NibbleGroup*>(shared_scratch());
};

inline void multiply_groups(const QuantisedProductArgs& args) {
  const QuantisedMatrix& weights = args.weights;
  std::vector<int32_t> sorted;
  const int32_t* order = nullptr;
  if (weights.grouping.is_reordered && weights.grouping.is_packed) {
    order = reinterpret_cast<const int32_t*>(weights.data + Packing(weights).order);
  } else if (weights.grouping.is_reordered) {
    sorted = sort_inputs(weights);
    order = sorted.data();
  }
  const RowTiles shares(args.a.rows, GroupedProduct::most_rows(weights));
  for (int64_t share = 0; share < shares.count(); ++share) {
    GroupedProduct(args, order, shares.first_row(share), shares.rows(share)).run();
  }
}

}  // namespace headrace::cpu::HEADRACE_ISA
