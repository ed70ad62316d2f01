#include "train/fallback.h"

#include "train/records.h"

namespace headrace {

TrainerFallback::TrainerFallback(Trainer& trainer, const Model& model,
                                 const std::filesystem::path& folder)
    : trainer_(trainer),
      records_(claim_own_records(File::scratch(folder, File::Caching::kDirect), model,
                                 trainer.layout())) {
  take();
}

void TrainerFallback::take() {
  finish();
  origin_ = {.updates = trainer_.updates()};
  is_saving_ = origin_.updates > 0;
  if (is_saving_) trainer_.begin_save(records_);
}

void TrainerFallback::finish() {
  if (!std::exchange(is_saving_, false)) return;
  SliceChecksums checksums = trainer_.finish_save();
  for (size_t i = 0; i < records_.size(); ++i) {
    origin_.records.push_back(
        {records_[i].file, records_[i].offset, false, std::move(checksums.at(i))});
  }
}

void TrainerFallback::restore() {
  finish();
  trainer_.restore(origin_);
}

}  // namespace headrace
