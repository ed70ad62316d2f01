#include <unistd.h>

#include <array>
#include <thread>

#include "formats/safetensors_writer.h"
#include "io/atomic_folder.h"
#include "io/checked_file.h"
#include "io/json.h"
#include "support/basics.h"

namespace headrace {
namespace {

std::string safetensors(const std::string& header, int64_t data_bytes) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header +
         std::string(data_bytes, 'x');
}

std::string tensor(const std::string& name, const std::string& shape, int begin, int end) {
  return fmt::format(R"("{}":{{"dtype":"F32","shape":{},"data_offsets":[{},{}]}})", name, shape,
                     begin, end);
}

TEST(Safetensors, WhatIsWrittenIsReadBackWithAndWithoutShards) {
  for (const int64_t shard_bytes : {int64_t{100}, kGiB}) {
    const TempFolder folder;
    const std::vector<SafetensorsWriter::Tensor> tensors = {
        {"a", {3, 7}, DType::kBF16}, {"c", {99}, DType::kBF16}, {"b", {1}, DType::kBF16}};
    const std::string values = Dice(0).bytes(300);
    SafetensorsWriter writer(folder.path(), tensors, shard_bytes);
    for (const int index : {2, 0, 1}) {
      const auto bytes =
          std::as_bytes(std::span(values)).subspan(index, 2 * element_count(tensors[index].shape));
      writer.write(index, 1, bytes.subspan(1));
      writer.write(index, 0, bytes.first(1));
    }
    writer.finish();
    EXPECT_EQ(exists(folder.path() / "model.safetensors.index.json"), shard_bytes == 100);

    const StoredTensors stored = read_safetensors_folder(folder.path());
    for (size_t i = 0; i < tensors.size(); ++i) {
      const StoredTensor& found = stored.at(tensors[i].name);
      std::string bytes(found.bytes, '\0');
      File::open(found.file->name()).read(found.offset, bytes.data(), found.bytes);
      EXPECT_EQ(found.shape, tensors[i].shape);
      EXPECT_EQ(bytes, values.substr(i, 2 * element_count(found.shape)));
    }
  }
}

TEST(Safetensors, AFileThatContradictsItselfIsRefused) {
  const TempFolder folder;
  const std::string first = "{" + tensor("a", "[2]", 0, 8);
  const std::vector<std::pair<std::string, std::string>> cases = {
      {safetensors(first + "}", 7), "truncated"},
      {safetensors(first + "}", 9), "inconsistent"},
      {safetensors(first + "," + tensor("b", "[2]", 4, 12) + "}", 12), "overlaps"},
      {safetensors(first + "," + tensor("b", "[2]", 12, 20) + "}", 20), "leaves a gap"},
      {safetensors("{" + tensor("a", "[3]", 0, 8) + "}", 8), "takes 12 bytes"},
      {safetensors("{" + tensor("a", "[4294967296,4294967296]", 0, 0) + "}", 0), "but has 0"},
      {safetensors("{" + tensor("a", "[-2]", 0, 8) + "}", 8), "lacks a valid"},
      {safetensors(first, 8), "invalid JSON"},
      {safetensors(std::string(1000, '['), 0), "nested deeper"},
      {"version 1 of a pointer file", "Git LFS"},
  };
  for (const auto& [bytes, cause] : cases) {
    const std::filesystem::path path = folder.write("file", bytes);
    EXPECT_THAT([&] { read_safetensors(path); }, throws(cause));
  }
}

TEST(Safetensors, ADamagedHeaderIsRefusedOrStaysInsideTheFile) {
  const TempFolder folder;
  const std::string good =
      safetensors("{" + tensor("a", "[2]", 0, 8) + "," + tensor("b", "[1,3]", 8, 20) + "}", 20);
  const std::string letters = "0123456789-.,:[]{}\"e\xff";
  Dice dice(0);
  // All are written first, as opening a file that is brand new waits for the clock's next tick.
  std::vector<std::filesystem::path> paths;
  for (int trial = 0; trial < 1000; ++trial) {
    std::string bytes = good;
    bytes[dice.between(0, std::ssize(good) - 21)] =
        letters[dice.between(0, std::ssize(letters) - 1)];
    paths.push_back(folder.write("file" + std::to_string(trial), bytes));
  }
  for (const std::filesystem::path& path : paths) {
    try {
      for (const auto& [name, found] : read_safetensors(path)) {
        EXPECT_LE(found.offset + found.bytes, std::ssize(good));
      }
    } catch (const InputError& error) {
      EXPECT_THAT(error.what(), testing::HasSubstr("file"));
    }
  }
}

TEST(Safetensors, AnIndexCannotLeaveItsFolder) {
  const TempFolder folder;
  folder.write("model.safetensors.index.json", R"({"weight_map": {"a": "../other"}})");
  EXPECT_THAT([&] { read_safetensors_folder(folder.path()); }, throws("same folder"));
}

TEST(AtomicFolder, AppearsOnlyOnCommitAndNeverReplaces) {
  const TempFolder folder;
  const auto attempt = [&](const char* file, bool commit) {
    AtomicFolder model(folder.path() / "model");
    File::create(model.path() / file);
    if (commit) model.commit();
  };
  attempt("first", false);
  EXPECT_TRUE(is_empty(folder.path()));
  attempt("second", true);
  EXPECT_THROW(attempt("third", true), Error);
  EXPECT_TRUE(exists(folder.path() / "model" / "second"));
}

TEST(CheckedFile, FindsAnyByteThatIsNotAsItWasWritten) {
  const std::string bytes = Dice(0).bytes(kMiB + 100);
  for (const int64_t changed : {int64_t{0}, kMiB + 7, kMiB + 99}) {
    const TempFolder folder;
    CheckedFile file(folder.path() / "file");
    file.write(50, bytes.data() + 50, kMiB + 50);
    file.write(0, bytes.data(), 50);
    file.finish();
    const char other = static_cast<char>(bytes[changed] ^ 4);
    File::reopen(folder.path() / "file").write(changed, &other, 1);
    EXPECT_THAT([&] { file.finish(); }, throws<DiskError>("other bytes"));
  }
}

TEST(AtomicFolder, ASecondWriterIsRefusedAndHarmsNothing) {
  const TempFolder folder;
  AtomicFolder first(folder.path() / "out");
  replace_file(first.path() / "a", "text");
  EXPECT_THAT([&] { const AtomicFolder second(folder.path() / "out"); }, throws("another process"));
  first.commit();
  EXPECT_EQ(contents_of(folder.path() / "out" / "a"), "text");
}

std::vector<std::string> names_in(const TempFolder& folder) {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder.path())) {
    names.push_back(entry.path().filename());
  }
  return names;
}

TEST(ReplaceFile, TakesOverWhatAKillLeftWhateverTheLengthOfTheName) {
  for (const size_t length : {1, 246, 247, 255}) {
    const TempFolder folder;
    const std::string name(length, 'n');
    const auto die = [](const File& file) {
      file.append("the start of a longer text");
      _exit(3);
    };
    EXPECT_EXIT(replace_file(folder.path() / name, die), testing::ExitedWithCode(3), "");
    EXPECT_THAT(names_in(folder), testing::ElementsAre(testing::EndsWith(".partial")));
    replace_file(folder.path() / name, "text");
    EXPECT_EQ(contents_of(folder.path() / name), "text");
    EXPECT_THAT(names_in(folder), testing::ElementsAre(name));
  }
}

TEST(ReplaceFile, WritesThroughNoLink) {
  const TempFolder folder;
  const auto other = folder.write("other", "kept");
  for (const char* name : {"file", ".file.partial"}) {
    std::filesystem::create_symlink("other", folder.path() / name);
  }
  replace_file(folder.path() / "file", "text");
  EXPECT_EQ(contents_of(other), "kept");
  EXPECT_EQ(contents_of(folder.path() / "file"), "text");
}

TEST(ReplaceFile, WritersOfOneFileTakeTurns) {
  const TempFolder folder;
  const auto path = folder.path() / "file";
  const auto write = [&](char letter) {
    for (int turn = 0; turn < 20; ++turn) {
      replace_file(path, [&](const File& file) {
        for (int part = 0; part < 3; ++part) file.append({&letter, 1});
      });
      EXPECT_THAT(contents_of(path), testing::AnyOf("aaa", "bbb", "ccc"));
    }
  };
  {
    const std::array writers{std::jthread(write, 'a'), std::jthread(write, 'b')};
    write('c');
  }
  EXPECT_THAT(names_in(folder), testing::ElementsAre("file"));
}

TEST(File, ScratchHasNoNameAndRefusesMoreThanTheDiskHas) {
  const TempFolder folder;
  const File file = File::scratch(folder.path());
  EXPECT_TRUE(is_empty(folder.path()));
  EXPECT_THAT([&] { file.preallocate(int64_t{1} << 62); }, throws<Error>("cannot reserve"));
}

}  // namespace
}  // namespace headrace
