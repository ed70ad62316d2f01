#include "train/data/feature_table.h"

#include "base/checksum.h"

namespace headrace {

FeatureTable::FeatureTable(const std::filesystem::path& scratch_folder)
    : records_(File::scratch(scratch_folder)), offsets_(File::scratch(scratch_folder), 0) {}

void FeatureTable::put(int64_t number, const Tensor& rows) {
  const Tensor own = rows.cpu();
  const auto bytes = static_cast<int64_t>(own.nbytes());
  const uint64_t sum = checksum(own.data_ptr(), bytes, number);
  records_.write(end_, &sum, sizeof sum);
  records_.write(end_ + int64_t{sizeof sum}, own.data_ptr(), bytes);
  offsets_.put(number, 0, static_cast<double>(end_));
  end_ += int64_t{sizeof sum} + bytes;
}

void FeatureTable::get(int64_t number, const Tensor& rows) const {
  const Tensor own =
      rows.is_cpu() ? rows : rows.new_empty(rows.sizes(), rows.options().device(c10::kCPU));
  const auto bytes = static_cast<int64_t>(own.nbytes());
  const auto offset = static_cast<int64_t>(offsets_.at(number, 0));
  uint64_t sum = 0;
  records_.read(offset, &sum, sizeof sum);
  records_.read(offset + int64_t{sizeof sum}, own.data_ptr(), bytes);
  if (sum != checksum(own.data_ptr(), bytes, number)) {
    throw checksum_mismatch(records_, offset, "an encoder's features");
  }
  if (!rows.is_cpu()) rows.copy_(own);
}

}  // namespace headrace
