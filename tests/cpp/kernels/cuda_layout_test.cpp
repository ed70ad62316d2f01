// The index arithmetic of the CUDA kernels.

#include "kernels/cuda/layout.h"

#include "kernels/cuda/row_layout.h"
#include "support/basics.h"

namespace headrace::cuda {
namespace {

TEST(CudaLayout, RunsAndBandsCoverEveryValueOnce) {
  Dice dice(0);
  for (int trial = 0; trial < 100; ++trial) {
    const int64_t width = dice.between(1, 300);
    const Vectors vectors{dice.between(1, 140), dice.between(1, 3), width, width};
    const int64_t cols = vectors.per_row * width;
    std::vector<int> visits(vectors.rows * cols);
    for (int64_t thread = 0; thread < blocks_for_runs(vectors) * kThreads; ++thread) {
      const auto [place, first, length] = share_of(vectors, thread);
      for (int i = 0; i < length; ++i) ++visits.at(place.row * cols + place.col + i);
    }
    ASSERT_THAT(visits, testing::Each(1));
    for (unsigned block = 0; block < blocks_for_bands(vectors); ++block) {
      const Band band = band_of(vectors, block);
      for (int64_t vector = band.begin_vector; vector < band.end_vector; ++vector) {
        const Place start = vectors.start(vector);
        ASSERT_EQ(start.row / kNormRowsPerSum, band.sum);
        for (int64_t at = band.first; at < std::min(width, band.first + kWarpColumns); ++at) {
          ++visits.at(start.row * cols + start.col + at);
        }
      }
    }
    ASSERT_THAT(visits, testing::Each(2));
  }
}

TEST(CudaLayout, ARowIsCopiedOnceInWordsThatKeepToTheLinksLines) {
  alignas(kRequestBytes) static std::byte memory[2 * kRequestBytes];
  Dice dice(1);
  for (int trial = 0; trial < 500; ++trial) {
    const int64_t unit = int64_t{1} << dice.between(0, 7);
    const int64_t row_bytes = unit * dice.between(1, 3000 / unit);
    const RowCopyArgs args{memory + unit * dice.between(0, 1), row_bytes, memory, row_bytes,
                           row_bytes};
    const RowCopyLayout layout = layout_of(args);
    ASSERT_GE(layout.word_bytes, std::min(unit, kWidestWord));
    // Rows and threads past 2^32.
    const int64_t item = dice.between(0, int64_t{1} << 33);
    const uintptr_t address =
        reinterpret_cast<uintptr_t>(args.from) + dice.between(0, int64_t{1} << 34) * row_bytes;
    std::vector<int> visits(row_bytes);
    for (int64_t thread = item * layout.row_threads; thread < (item + 1) * layout.row_threads;
         ++thread) {
      const int64_t at = word_of(layout, thread, address, row_bytes);
      if (at < 0) continue;
      ASSERT_EQ((address + at) % layout.word_bytes, 0);
      if (row_bytes >= kRequestBytes) {
        ASSERT_EQ((address + at) % kRequestBytes, thread * layout.word_bytes % kRequestBytes);
      }
      for (int64_t byte = at; byte < at + layout.word_bytes; ++byte) ++visits.at(byte);
    }
    ASSERT_THAT(visits, testing::Each(1));
  }
}

// A million rows of a 7B model's MLP have more threads than 2^31, and more values than 2^34.
TEST(CudaLayout, ReachesTheLastValueOfATensorPastTwoToThe32) {
  const Vectors vectors{1 << 20, 1, 18944};
  const int64_t blocks = blocks_for_runs(vectors);
  ASSERT_LE(blocks, kMaxBlocks);
  const auto [place, first, length] = share_of(vectors, thread_number(blocks - 1, kThreads - 1));
  const Matrix matrix{nullptr, DType::kBF16, vectors.rows, vectors.width, vectors.width};
  EXPECT_EQ(offset_bytes(matrix, place + length), int64_t{18944} << 21);
  EXPECT_EQ(share_of(vectors, thread_number(blocks, 0)).length, 0);
  EXPECT_EQ(thread_number(kMaxBlocks, 0), kMaxBlocks << 8);
  const Vectors heads{int64_t{1} << 27, 64, 128, 128};
  EXPECT_EQ(band_of(heads, blocks_for_bands(heads) - 1).end_vector, int64_t{1} << 33);
}

}  // namespace
}  // namespace headrace::cuda
