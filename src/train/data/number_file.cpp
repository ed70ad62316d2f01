#include "train/data/number_file.h"

#include "base/checksum.h"

namespace headrace {
namespace {

struct NumberRecord {
  double value = 0;
  uint64_t sum = 0;
};

constexpr int64_t kNumberBytes = sizeof(NumberRecord);
// It takes the place of one record.
constexpr std::string_view kNumberHeader = "headrace refs 1\n";

int64_t number_offset(int64_t index) { return (index + 1) * kNumberBytes; }

}  // namespace

NumberFile::NumberFile(File file, uint64_t key) : file_(std::move(file)), key_(key) {
  std::string header(std::min(file_.size_bytes(), kNumberBytes), '\0');
  file_.read(0, header.data(), std::ssize(header));
  if (header == kNumberHeader) return;
  file_.truncate(0);
  file_.write(0, kNumberHeader.data(), kNumberBytes);
}

std::optional<double> NumberFile::find(int64_t index, uint64_t contents) const {
  if (number_offset(index + 1) > file_.size_bytes()) return std::nullopt;
  NumberRecord record;
  file_.read(number_offset(index), &record, kNumberBytes);
  if (record.sum != checksum(&record.value, sizeof record.value, key_ ^ contents)) {
    return std::nullopt;
  }
  return record.value;
}

double NumberFile::at(int64_t index, uint64_t contents) const {
  if (const std::optional<double> value = find(index, contents)) return *value;
  throw checksum_mismatch(file_, number_offset(index), fmt::format("example {}", index));
}

void NumberFile::put(int64_t index, uint64_t contents, double value) const {
  const NumberRecord record{value, checksum(&value, sizeof value, key_ ^ contents)};
  file_.write(number_offset(index), &record, kNumberBytes);
}

}  // namespace headrace
