#pragma once

#include "kernels/cpu/matmul/gemm.h"
#include "kernels/cpu/matmul/grouped_tile.h"

// A product with the weights of a release, for any number of rows. A task takes a band of rows past
// a few strips. Weights that lie as in their file are packed on the way, a part of their depth at a
// time, and so give the bits that packed ones do.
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
    if (nibbles_) parallel_for(panes_.count(), [&](int64_t pane) { round_pane(pane); });
    parallel_for(bands_ * tasks_, [&](int64_t task) { multiply(task / tasks_, task % tasks_); });
  }

 private:
  static constexpr int64_t kBandRows = 96;
  static constexpr int64_t kRunDepth = 512;
  static constexpr int64_t kLeadBytes = 2048;
  static constexpr int64_t kTaskColumns = kBlockStrips * kStripColumns;

  struct Scratch {
    float totals[kBandRows * kTaskColumns];
    float left[kBandRows * kRunDepth];
    float expanded[kMaxStrips * kMaxPackedDepth * kStripColumns];
    float sums[kStripColumns * kMaxStrips * kPaneRows];
    uint8_t packed[kBlockStrips][(kRunDepth / 4 + kRunDepth / kGroupDepth + 1) * kLineBytes];
  };
  static_assert(sizeof(Scratch) <= kThreadScratchBytes);

  // What a task works on.
  struct Band {
    int64_t begin, end;  // Panes.
    int64_t strips;
    Scratch& scratch;
  };

  // Wide tasks share more, but each thread needs several, so that all end together.
  int64_t choose_width() const {
    const int64_t for_one_row = nibbles_ ? kNibbleRowStrips : kMaxStrips;
    const int64_t most = is_packed_ && rows_ == 1 ? for_one_row : kBlockStrips;
    const int64_t share = strips_ * bands_ / (int64_t{is_packed_ ? 4 : 1} * thread_count());
    if (share >= most) return most;
    return static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(share) | 1));
  }

  NibbleGroup* rounded(int64_t pane, int64_t slab) const {
    const int64_t groups = packing_.depth / kGroupDepth;
    return rounded_ + (panes_.first_row(pane) * packing_.slabs + slab * panes_.rows(pane)) * groups;
  }

  int64_t column_of(int64_t task, int64_t strip) const {
    return (task * task_step_ + strip * strip_step_) * kStripColumns;
  }

  // Where a pane starts among the rows of its band.
  int64_t place_of(const Band& band, int64_t pane) const {
    return panes_.first_row(pane) - panes_.first_row(band.begin);
  }

  float* totals_of(const Band& band, int64_t pane) const {
    return band.scratch.totals + place_of(band, pane) * band.strips * kStripColumns;
  }

  const Bf16* input(int64_t pane, int64_t row) const {
    return row_of<Bf16>(args_.a, first_row_ + panes_.first_row(pane) + row);
  }

  void round_pane(int64_t pane) const {
    const int64_t rows = panes_.rows(pane);
    for (int64_t row = 0; row < rows; ++row) {
      const Bf16* from = input(pane, row);
      NibbleGroup* to = rounded(pane, 0) + row;
      for (int64_t at = 0; at < packing_.slabs * packing_.depth; at += kGroupDepth, to += rows) {
        const int64_t count = std::min(args_.a.cols - at, kGroupDepth);
        Bf16 sorted[kGroupDepth];
        for (int64_t i = 0; order_ != nullptr && i < count; ++i) sorted[i] = from[order_[at + i]];
        round_for_nibbles(order_ != nullptr ? sorted : from + at, count,
                          (at & (packing_.depth - 1)) == 0 ? 0 : to[-rows].sum, *to);
      }
    }
  }

  // Several panes each fetch a share of the next run.
  void multiply_nibbles(const Band& band, SlabRun run, int64_t first_slab) const {
    const NibbleTiles& tiles = nibble_tiles();
    const int64_t shares = band.end - band.begin;
    const int64_t bytes = run.slabs * packing_.slab_bytes;
    for (int64_t pane = band.begin; pane < band.end; ++pane) {
      if (is_packed_ && shares > 1) {
        run.ahead = run.strips + bytes + bytes * (pane - band.begin) / shares;
        run.ahead_step = ceil_div(kLineBytes, shares);
      }
      tiles[panes_.rows(pane) - 1](run, band.strips, rounded(pane, first_slab),
                                   totals_of(band, pane));
    }
  }

  void multiply_fp8(const Band& band, const SlabRun& run, int64_t first_slab) const {
    const int64_t first = first_slab * run.depth;
    const int64_t depth = run.slabs * run.depth;
    const auto left_of = [&](int64_t pane) {
      return band.scratch.left + place_of(band, pane) * depth;
    };
    const int64_t present = std::min(depth, args_.a.cols - first);
    if (present < depth) std::fill(left_of(band.begin), left_of(band.end), 0.0F);
    for (int64_t pane = band.begin; pane < band.end; ++pane) {
      float* left = left_of(pane);
      for (int64_t row = 0, rows = panes_.rows(pane); row < rows; ++row) {
        const Bf16* from = input(pane, row) + first;
        for_each_vector(present, [&](int64_t at, int64_t count) {
          const int64_t lane = at & (kStripColumns - 1);
          store(left + (at - lane) * rows + row * kStripColumns + lane, load(from + at, count));
        });
      }
    }
    for (int64_t strip = 0; strip < band.strips; strip += kMaxStrips) {
      const int64_t strips = std::min<int64_t>(kMaxStrips, band.strips - strip);
      const SlabRun own = run.from_strip(strip);
      if (rows_ == 1) {
        static constexpr std::array kTiles = {multiply_fp8_row<1>, multiply_fp8_row<2>,
                                              multiply_fp8_row<3>};
        kTiles[strips - 1](own, band.scratch.left, band.scratch.totals + strip * kStripColumns);
        continue;
      }
      for (int64_t slab = 0; slab < run.slabs; ++slab) {
        const uint8_t* header = own.strips + slab * packing_.slab_bytes;
        const int64_t values = run.depth * kStripColumns;
        for (int64_t s = 0; s < strips; ++s) {
          const uint8_t* codes = header + s * run.strip_stride;
          expand_fp8(codes, run.depth, codes + kLeadBytes, band.scratch.expanded + s * values);
        }
        for (int64_t pane = band.begin; pane < band.end; ++pane) {
          const int64_t rows = panes_.rows(pane);
          multiply_strips<float>({left_of(pane) + slab * run.depth * rows, band.scratch.expanded,
                                  values, run.depth, band.scratch.sums},
                                 rows, strips);
          add_scaled(band.scratch.sums, header, run.strip_stride, strips, rows,
                     totals_of(band, pane) + strip * rows * kStripColumns);
        }
      }
    }
  }

  void multiply(int64_t band_index, int64_t task) const {
    const int64_t first_strip = task * task_step_;
    const Band band{panes_.count() * band_index / bands_,
                    panes_.count() * (band_index + 1) / bands_,
                    std::min(width_, ceil_div(strips_ - first_strip, strip_step_)),
                    *reinterpret_cast<Scratch*>(thread_scratch())};
    std::fill(band.scratch.totals, totals_of(band, band.end), 0.0F);
    const Epilogue epilogue{args_.out, args_.addend, args_.bias};
    for (int64_t strip = 0; rows_ == 1 && strip < band.strips; ++strip) {
      // Another core has had these lines last.
      for (const Matrix* row : {&args_.out, &args_.addend, &args_.bias}) {
        if (row->data == nullptr) continue;
        __builtin_prefetch(
            static_cast<char*>(row->data) + column_of(task, strip) * size_of(row->dtype), 1);
      }
    }
    const bool in_one_run = is_packed_ && nibbles_ && panes_.count() == 1;
    const int64_t step = in_one_run ? packing_.slabs : kRunDepth / packing_.depth;
    for (int64_t first = 0; first < packing_.slabs; first += step) {
      const int64_t slabs = std::min(step, packing_.slabs - first);
      SlabRun run{band.scratch.packed[0], sizeof(band.scratch.packed[0]), slabs, packing_.depth};
      if (is_packed_) {
        const uint8_t* start =
            args_.weights.data + first_strip * packing_.strip_bytes + first * packing_.slab_bytes;
        run = {start,
               strip_step_ * packing_.strip_bytes,
               slabs,
               packing_.depth,
               start + kLeadBytes,
               kLineBytes};
      } else {
        BlockPacker(args_.weights, order_, first_strip, band.strips)
            .pack(first, slabs, band.scratch.packed[0], run.strip_stride);
      }
      nibbles_ ? multiply_nibbles(band, run, first) : multiply_fp8(band, run, first);
    }
    for (int64_t pane = band.begin; pane < band.end; ++pane) {
      const int64_t rows = panes_.rows(pane);
      float* total = totals_of(band, pane);
      for (int64_t strip = 0; strip < band.strips; ++strip, total += rows * kStripColumns) {
        const int64_t col = column_of(task, strip);
        const Corner corner{first_row_ + panes_.first_row(pane), rows, col,
                            std::min(kStripColumns, args_.out.cols - col)};
        epilogue.add<kStripColumns>(total, corner);
        epilogue.write<kStripColumns>(total, corner);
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
  const int64_t pane_rows_ = nibbles_ ? kNibbleTileRows : kPaneRows;
  const Panes panes_{rows_, pane_rows_};
  const int64_t strips_ = ceil_div(args_.out.cols, kStripColumns);
  const int64_t bands_ = ceil_div(panes_.count(), kBandRows / pane_rows_);
  const int64_t width_ = choose_width();
  const int64_t tasks_ = ceil_div(strips_, width_);
  // A task's packed strips are far apart, and each runs on into one of the next task's. So a thread
  // reads a few long streams.
  const int64_t task_step_ = is_packed_ ? 1 : width_;
  const int64_t strip_step_ = is_packed_ ? tasks_ : 1;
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
  const Panes shares(args.a.rows, GroupedProduct::most_rows(weights));
  for (int64_t share = 0; share < shares.count(); ++share) {
    GroupedProduct(args, order, shares.first_row(share), shares.rows(share)).run();
  }
}

}  // namespace headrace::cpu::HEADRACE_ISA
