#include "train/data/dataset.h"

#include "support/basics.h"

namespace headrace {
namespace {

TEST(BatchCursor, EachEpochTakesEveryExampleOnceInFullStepsAndANewOrder) {
  const TempFolder folder;
  Dataset dataset(folder.path(), 100);
  Dice dice(0);
  for (int32_t id = 0; id < 100; ++id) {
    const std::vector<int32_t> ids(dice.between(2, 30), id);
    dataset.append({ids, ids});
  }
  BatchCursor cursor(dataset, 64, 7);
  std::array<std::vector<int32_t>, 2> orders;
  for (int epoch = 0; epoch < 2; ++epoch) {
    for (int64_t room = 0; cursor.epochs() < epoch + 1;) {
      const Batch batch = cursor.read_next();
      EXPECT_GT(std::ssize(batch.front().ids), room);
      room = 64;
      for (const Example& example : batch) {
        orders[epoch].push_back(example.ids.back());
        room -= std::ssize(example.ids);
      }
      EXPECT_GE(room, 0);
    }
    EXPECT_EQ(std::set(orders[epoch].begin(), orders[epoch].end()).size(), 100);
    EXPECT_EQ(orders[epoch].size(), 100);
  }
  EXPECT_NE(orders[0], orders[1]);
}

TEST(Dataset, AMismatchHasItsOwnPromptAndTheAnswerBeforeItInItsStep) {
  const TempFolder folder;
  Dataset dataset(folder.path(), 100, {.marks = true, .mismatches = true}, 5);
  constexpr int32_t kNo = kIgnoredLabel;
  dataset.append({{1, 2, 3, 4}, {kNo, kNo, kNo, 4}, 1});
  dataset.append({{5, 6, 7, 8}, {kNo, 6, 7, 8}, 0});
  dataset.append({{9, 10}, {9, 10}, 1});
  EXPECT_EQ(dataset.shape().longest, 5);
  EXPECT_THAT(dataset.mismatch(std::vector<int64_t>{1, 0}), testing::ElementsAre(4, 3));
  dataset.mismatch(std::vector<int64_t>{2});
  EXPECT_THAT(dataset.read(0).mismatch->ids, testing::ElementsAre(1, 2, 3, 6, 7));
  EXPECT_THAT(dataset.read(0).mismatch->labels, testing::ElementsAre(kNo, kNo, kNo, 6, 7));
  EXPECT_THAT(dataset.read(1).mismatch->ids, testing::ElementsAre(5, 4));
  EXPECT_THAT(dataset.read(2).mismatch->ids, testing::ElementsAre(9, 6, 7, 8));
  EXPECT_EQ(dataset.read(2).mark, 1);
}

TEST(Dataset, RefusesWhatCannotBeTrained) {
  const TempFolder folder;
  Dataset dataset(folder.path(), 10);
  const auto appending = [&](const Example& example) {
    return [&dataset, example] { dataset.append(example); };
  };
  EXPECT_THAT(appending({{1, 10}, {1, 1}}), throws("outside the vocabulary"));
  EXPECT_THAT(appending({{1, 2}, {1, kIgnoredLabel}}), throws("no trainable token"));
  EXPECT_THAT(appending({{1, 2}, {1}}), throws("1 labels for 2 ids"));
  EXPECT_EQ(dataset.shape().examples, 0);
}

}  // namespace
}  // namespace headrace
