#include "tasks/graph/data/stored_graph.h"

#include <bit>

#include "base/checksum.h"
#include "base/random.h"
#include "base/sizes.h"
#include "run/disk_space.h"

namespace headrace::graph {
namespace {

// A sector, since a sampler wants a few edges from each of many places.
constexpr int64_t kEdgePageBytes = 512;

int bits_for(int64_t count) { return static_cast<int>(std::bit_width<uint64_t>(count - 1)); }

int64_t count_relations(const GraphData& data, const GraphForm& form) {
  if (!form.keeps_relations || data.relations().size() == 0) return 1;
  return data.relations().size() * (form.directed ? 1 : 2);
}

}  // namespace

template <class Use>
void StoredGraph::for_each_entry(const GraphData& data, const Use& use) const {
  const auto entry = [this](uint64_t relation, uint64_t source) {
    return (relations_ > 1 ? relation << source_bits_ : 0) | source;
  };
  data.for_edges([&](std::span<const Edge> edges) {
    for (const Edge& edge : edges) {
      use(edge.target, entry(edge.relation, edge.source));
      if (!form_.directed) use(edge.source, entry(edge.relation + relations_ / 2, edge.target));
    }
  });
}

// The nodes whose edges fit in memory are sorted at a time, each time from a scan of all edges.
StoredGraph::StoredGraph(const GraphData& data, const GraphForm& form,
                         const std::filesystem::path& folder, int64_t ram_bytes,
                         const std::function<void(double)>& on_progress)
    : form_(form),
      relations_(count_relations(data, form)),
      source_bits_(bits_for(data.nodes())),
      entry_bytes_(std::max<int64_t>(ceil_div(source_bits_ + bits_for(relations_), 8), 1)) {
  const int64_t total = data.edges() * (form.directed ? 1 : 2);
  check_scratch(folder, total * entry_bytes_);
  starts_.resize(data.nodes() + 1);
  for_each_entry(data, [&](int32_t node, uint64_t /*entry*/) { ++starts_[node]; });
  const int64_t most = std::max(ram_bytes / 8, std::ranges::max(starts_));

  File file = File::scratch(folder);
  std::vector<uint64_t> entries(std::min(most, total));
  int64_t kept = 0;
  for (int64_t first = 0, end = 0; first < nodes(); first = end) {
    on_progress(static_cast<double>(first) / static_cast<double>(nodes()));
    // For these nodes, each count becomes a place in `entries`, and then one in the file.
    for (int64_t place = 0; end < nodes() && place + starts_[end] <= most; ++end) {
      place += std::exchange(starts_[end], place);
    }
    for_each_entry(data, [&](int32_t node, uint64_t entry) {
      if (node >= first && node < end) entries[starts_[node]++] = entry;
    });
    for (int64_t node = first, place = 0; node < end; ++node) {
      const std::span own(entries.begin() + place, entries.begin() + starts_[node]);
      place = std::exchange(starts_[node], kept);
      std::ranges::sort(own);
      const std::span distinct(own.begin(), std::ranges::unique(own).begin());
      for (const uint64_t entry : distinct) append(entry, file);
      kept += std::ssize(distinct);
      largest_degree_ = std::max(largest_degree_, std::ssize(distinct));
    }
  }
  starts_.back() = kept;
  unwritten_.resize(round_up(std::ssize(unwritten_), kDiskPageBytes));
  write_pages(file);
  fingerprint_ = checksum(starts_.data(), 8 * std::ssize(starts_), fingerprint_);
  const int64_t pages = file.size_bytes() / kEdgePageBytes;
  file_ = {std::make_shared<const File>(std::move(file).direct()),
           0,
           {pages, kEdgePageBytes},
           at::kByte};
}

void StoredGraph::append(uint64_t entry, const File& file) {
  static_assert(std::endian::native == std::endian::little);
  fingerprint_ = random_bits(fingerprint_, entry);
  unwritten_.append(reinterpret_cast<const char*>(&entry), entry_bytes_);
  if (const int64_t left = -std::ssize(unwritten_) & (kEdgePageBytes - 1); left < entry_bytes_) {
    unwritten_.append(left, '\0');
    if (std::ssize(unwritten_) == kMiB) write_pages(file);
  }
}

void StoredGraph::write_pages(const File& file) {
  file.append(unwritten_);
  unwritten_.clear();
}

void StoredGraph::open(const TableOptions& options) {
  table_.reset();
  table_ = std::make_unique<Table>(file_, options);
}

void StoredGraph::read(std::span<const int64_t> edges, EdgeList& list) const {
  const int64_t per_page = kEdgePageBytes / entry_bytes_;
  // Neighbouring edges that share a page ask for it once.
  std::vector<int64_t> pages;
  std::vector<int32_t> firsts;
  for (int32_t item = 0; item < std::ssize(edges); ++item) {
    if (!pages.empty() && pages.back() == edges[item] / per_page) continue;
    pages.push_back(edges[item] / per_page);
    firsts.push_back(item);
  }
  firsts.push_back(static_cast<int32_t>(edges.size()));
  list.sources.resize(edges.size());
  list.types.resize(edges.size());
  table_->look_at(pages, [&](int64_t index, const std::byte* page) {
    for (int32_t item = firsts[index]; item < firsts[index + 1]; ++item) {
      const std::byte* bytes = page + (edges[item] - pages[index] * per_page) * entry_bytes_;
      uint64_t entry = 0;
      for (int64_t at = 0; at < entry_bytes_; ++at) {
        entry |= static_cast<uint64_t>(bytes[at]) << 8 * at;
      }
      list.sources[item] = static_cast<int32_t>(entry & ((uint64_t{1} << source_bits_) - 1));
      list.types[item] = static_cast<int32_t>(entry >> source_bits_);
    }
  });
}

}  // namespace headrace::graph
