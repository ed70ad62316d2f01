#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "io/file.h"

namespace headrace {

struct FilePiece {
  std::shared_ptr<const File> file;
  int64_t offset = 0;
  int64_t bytes = 0;
};

// Ranges of files that are read as if they lay end to end, such as a matrix's codes and its scales.
using FilePieces = std::vector<FilePiece>;

// Those that hold `count` of the bytes from `first` on.
inline FilePieces cut(const FilePieces& pieces, int64_t first, int64_t count) {
  FilePieces own;
  for (const FilePiece& piece : pieces) {
    const int64_t begin = std::max<int64_t>(first, 0);
    const int64_t end = std::min(first + count, piece.bytes);
    if (begin < end) own.push_back({piece.file, piece.offset + begin, end - begin});
    first -= piece.bytes;
  }
  return own;
}

}  // namespace headrace
