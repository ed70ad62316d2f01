#include "train/objectives/reference_file.h"

#include "base/checksum.h"

namespace headrace {
namespace {

struct ReferenceRecord {
  double value = 0;
  uint64_t sum = 0;
};

constexpr int64_t kReferenceBytes = sizeof(ReferenceRecord);
// It takes the place of one record.
constexpr std::string_view kReferenceHeader = "headrace refs 1\n";

int64_t reference_offset(int64_t index) { return (index + 1) * kReferenceBytes; }

}  // namespace

ReferenceFile::ReferenceFile(const std::filesystem::path& path, uint64_t key)
    : file_(File::reopen_private(path, File::Caching::kBuffered)), key_(key) {
  std::string header(std::min(file_.size_bytes(), kReferenceBytes), '\0');
  file_.read(0, header.data(), std::ssize(header));
  if (header == kReferenceHeader) return;
  file_.truncate(0);
  file_.write(0, kReferenceHeader.data(), kReferenceBytes);
}

std::optional<double> ReferenceFile::find(int64_t index, uint64_t contents) const {
  if (reference_offset(index + 1) > file_.size_bytes()) return std::nullopt;
  ReferenceRecord record;
  file_.read(reference_offset(index), &record, kReferenceBytes);
  if (record.sum != checksum(&record.value, sizeof record.value, key_ ^ contents)) {
    return std::nullopt;
  }
  return record.value;
}

double ReferenceFile::at(int64_t index, uint64_t contents) const {
  if (const std::optional<double> value = find(index, contents)) return *value;
  throw checksum_mismatch(file_, reference_offset(index), fmt::format("example {}", index));
}

void ReferenceFile::put(int64_t index, uint64_t contents, double value) const {
  const ReferenceRecord record{value, checksum(&value, sizeof value, key_ ^ contents)};
  file_.write(reference_offset(index), &record, kReferenceBytes);
}

}  // namespace headrace
