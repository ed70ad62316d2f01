#include "tasks/graph/data/graph_data.h"

#include <fmt/ranges.h>

#include "base/checksum.h"
#include "base/random.h"
#include "base/sizes.h"
#include "base/system.h"
#include "io/json.h"
#include "tasks/graph/network/layers.h"

namespace headrace::graph {
namespace {

constexpr int64_t kEdgesAtOnce = int64_t{1} << 16;

std::string shown_name(std::string_view name) {
  constexpr size_t kShown = 80;
  return to_text(std::string(name.substr(0, kShown)) + (name.size() > kShown ? "..." : ""));
}

std::string filled(std::string_view cell, const char* column) {
  std::string name = to_name(cell);
  if (name.empty()) refuse("the {} is empty", column);
  return name;
}

Split split_named(std::string name) {
  constexpr std::pair<std::string_view, Split> kSpellings[] = {
      {"", Split::kNone},       {"train", Split::kTrain}, {"training", Split::kTrain},
      {"valid", Split::kValid}, {"val", Split::kValid},   {"validation", Split::kValid},
      {"dev", Split::kValid},   {"test", Split::kTest},   {"testing", Split::kTest}};
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  for (const auto& [spelling, split] : kSpellings) {
    if (name == spelling) return split;
  }
  refuse("unknown split {}\n  Known splits: train, valid (val, dev), test.", shown_name(name));
}

// As pandas, R, spreadsheets and databases write a missing value.
bool is_missing(std::string_view name) {
  constexpr std::array<std::string_view, 11> kSpellings = {
      "", "nan", "NaN", "NA", "<NA>", "N/A", "n/a", "#N/A", "NULL", "null", "\\N"};
  return std::ranges::count(kSpellings, name) > 0;
}

ArrayFile open_features(const std::filesystem::path& path) {
  ArrayFile array = open_array(path);
  const int64_t width = element_count({array.shape.begin() + 1, array.shape.end()});
  if (c10::isComplexType(array.type) || array.shape[0] < 1 || array.shape[0] > kMostNodes ||
      width < 1 || width > kMostWidth) {
    refuse("{}: expected up to {} rows of 1 to {} real numbers, got {} {}", path.string(),
           kMostNodes, kMostWidth, name_of(array.type), array.shape);
  }
  return array;
}

}  // namespace

GraphData::GraphData(const std::filesystem::path& scratch_folder,
                     const std::optional<std::filesystem::path>& features,
                     std::optional<int64_t> ram_bytes)
    : features_(features ? std::optional(open_features(*features)) : std::nullopt),
      ram_bytes_(ram_bytes),
      edge_file_(File::scratch(scratch_folder)) {}

int32_t GraphData::add_name(Names& names, const std::string& name, int64_t most,
                            const char* plural) {
  const int64_t before = names.size();
  const int32_t number = names.add(name);
  if (names.size() > most) refuse("over the limit of {} {}", most, plural);
  // Growing and sorting them takes as much again.
  if (number == before && names.size() % kEdgesAtOnce == 0 && ram_bytes_ &&
      resident_bytes() + 2 * names.bytes() > *ram_bytes_) {
    refuse("{} of RAM is too little for the names of over {} {}\n  Give a larger --ram.",
           format_size(*ram_bytes_), names.size(), plural);
  }
  return number;
}

void GraphData::add_node(std::string_view name, std::string_view list) {
  HEADRACE_CHECK(edge_count_ == 0, "GraphData: the nodes come before the edges");
  list_ = list;
  const int64_t before = nodes_.size();
  if (add_name(nodes_, filled(name, "node"), kMostNodes, "nodes") != before) {
    refuse("node {} is listed twice", shown_name(to_name(name)));
  }
}

void GraphData::check_list() const {
  if (!features_ || nodes() == features_->shape[0]) return;
  refuse("{} lists {} nodes, but {} has {} rows", list_, nodes(), features_->file->name(),
         features_->shape[0]);
}

int32_t GraphData::known_node(const std::string& name) {
  if (has_names()) {
    const int32_t node = nodes_.find(name);
    if (node != Names::kAbsent) return node;
    if (!list_.empty()) refuse("unknown node {}: it is not in {}", shown_name(name), list_);
    refuse("unknown node {}: no edge has it\n  To keep nodes without edges, list all in nodes.csv.",
           shown_name(name));
  }
  const std::optional<int64_t> row = to_integer(name);
  if (row && *row >= 0 && *row < nodes()) return static_cast<int32_t>(*row);
  refuse(
      "unknown node {}: the rows of {} are the nodes 0 to {}\n  If they have other ids, list those "
      "in nodes.csv, in the order of the rows.",
      shown_name(name), features_.value().file->name(), nodes() - 1);
}

void GraphData::add_edge(std::string_view source, std::optional<std::string_view> relation,
                         std::string_view target) {
  HEADRACE_CHECK(!has_all_edges_, "GraphData: the edges come before the labels");
  const auto node = [this](const std::string& name) {
    if (features_ || !list_.empty()) return known_node(name);
    if (is_missing(name)) {
      refuse("{} stands for a missing node\n  If it is a name, list all nodes in nodes.csv.",
             shown_name(name));
    }
    return add_name(nodes_, name, kMostNodes, "nodes");
  };
  Edge edge{.source = node(filled(source, "source")), .target = node(filled(target, "target"))};
  if (relation) {
    // Each has an inverse too.
    edge.relation =
        add_name(relations_, filled(*relation, "relation"), kMostRelations / 2, "relations");
  }
  unwritten_.push_back(edge);
  if (++edge_count_ % kEdgesAtOnce == 0) write_edges();
}

void GraphData::write_edges() {
  edge_file_.value().append(
      {reinterpret_cast<const char*>(unwritten_.data()), unwritten_.size() * sizeof(Edge)});
  unwritten_.clear();
}

void GraphData::close_edges() {
  if (std::exchange(has_all_edges_, true)) return;
  write_edges();
  if (!features_ && list_.empty()) node_numbers_ = nodes_.sort();
  relation_numbers_ = relations_.sort();
  labels_.assign(nodes(), Names::kAbsent);
  splits_.assign(nodes(), Split::kNone);
}

void GraphData::add_label(std::string_view node, std::string_view label,
                          std::optional<std::string_view> split) {
  close_edges();
  const int32_t number = known_node(filled(node, "node"));
  const std::string name = to_name(label);
  if (is_missing(name)) {
    if (!name.empty()) ++missing_labels_[name];
    return;
  }
  const int32_t own = add_name(classes_, name, kMostClasses, "classes");
  has_splits_ = split.has_value();
  const std::string split_name = to_name(split.value_or(""));
  const Split part = is_missing(split_name) ? Split::kNone : split_named(split_name);
  if (labels_[number] != Names::kAbsent && (labels_[number] != own || splits_[number] != part)) {
    refuse("node {} already has another {}", shown_name(node_name(number)),
           labels_[number] != own ? "label" : "split");
  }
  labels_[number] = own;
  splits_[number] = part;
}

void GraphData::share_out_labels() {
  const int64_t count = nodes() - std::ranges::count(labels_, Names::kAbsent);
  for (int64_t node = 0, index = 0; node < nodes(); ++node) {
    if (labels_[node] == Names::kAbsent) continue;
    const int64_t place = permute(index++, count, 0);
    splits_[node] = place < count / 10 ? Split::kValid : Split::kTrain;
    if (place >= count - count / 10) splits_[node] = Split::kTest;
  }
}

void GraphData::finish() {
  check_list();
  close_edges();
  if (!has_splits_) share_out_labels();
  const std::vector<int32_t> numbers = classes_.sort();
  for (int32_t node = 0; node < nodes(); ++node) {
    if (labels_[node] != Names::kAbsent) labels_[node] = numbers[labels_[node]];
    if (splits_[node] == Split::kNone) continue;
    members_.at(static_cast<size_t>(splits_[node])).push_back(node);
  }
  if (nodes_in(Split::kTrain).empty()) refuse("no node has both a label and the split \"train\"");
  if (classes_.size() < 2) {
    refuse("every label is {}, so there is nothing to tell apart", shown_name(classes_[0]));
  }
}

std::vector<std::string> GraphData::doubts() const {
  std::vector<std::string> all;
  all.reserve(missing_labels_.size());
  for (const auto& [name, count] : missing_labels_) {
    all.push_back(fmt::format("labels taken as missing: {} of {}", count, shown_name(name)));
  }
  std::vector<int64_t> counts(classes_.size());
  for (const int32_t label : labels_) {
    if (label != Names::kAbsent) ++counts[label];
  }
  if (const auto single = std::ranges::find(counts, 1); single != counts.end()) {
    all.push_back(fmt::format("classes with a single label: {}, such as {}",
                              std::ranges::count(counts, 1),
                              shown_name(classes_[static_cast<int32_t>(single - counts.begin())])));
  }
  if (classes_.size() > 2 && classes_[0] == "-1") {
    all.emplace_back("the label -1 is a class, so leave it empty where it means none");
  }
  return all;
}

std::string GraphData::node_name(int32_t node) const {
  return has_names() ? std::string(nodes_[node]) : std::to_string(node);
}

const std::vector<int32_t>& GraphData::nodes_in(Split split) const {
  return members_.at(static_cast<size_t>(split));
}

uint64_t GraphData::checksum_of_labels() const {
  uint64_t sum = checksum(labels_.data(), 4 * nodes(), checksum(splits_.data(), nodes()));
  for (const Names* names : {&nodes_, &relations_, &classes_}) {
    for (int32_t number = 0; number < names->size(); ++number) {
      sum = checksum((*names)[number].data(), std::ssize((*names)[number]), sum);
    }
  }
  return sum;
}

void GraphData::for_edges(const std::function<void(std::span<const Edge>)>& use) const {
  constexpr auto kEdgeBytes = static_cast<int64_t>(sizeof(Edge));
  std::vector<Edge> part;
  for (int64_t first = 0; first < edge_count_; first += kEdgesAtOnce) {
    part.resize(std::min(kEdgesAtOnce, edge_count_ - first));
    edge_file_.value().read(first * kEdgeBytes, part.data(), std::ssize(part) * kEdgeBytes);
    for (Edge& edge : part) {
      if (!relation_numbers_.empty()) edge.relation = relation_numbers_[edge.relation];
      if (node_numbers_.empty()) continue;
      edge = {node_numbers_[edge.source], edge.relation, node_numbers_[edge.target]};
    }
    use(part);
  }
}

void GraphData::forget_edges() {
  edge_file_.reset();
  node_numbers_ = std::vector<int32_t>();
}

}  // namespace headrace::graph
