#include "bindings/tensors.h"
#include "tasks/graph/graph_run.h"
#include "tasks/graph/network/guest_layer.h"

namespace headrace {
namespace {

using graph::GraphOptions;
using GraphHandle = Handle<graph::GraphRun>;

// A row from csv.reader.
class Cells {
 public:
  explicit Cells(py::handle row) : row_(row) {}

  // Absent for a column that the file does not have. A short row has empty cells.
  std::optional<std::string_view> operator[](std::optional<int64_t> column) const {
    if (!column) return std::nullopt;
    if (*column >= size()) return "";
    Py_ssize_t bytes = 0;
    const char* text = PyUnicode_AsUTF8AndSize(PyList_GetItem(row_.ptr(), *column), &bytes);
    if (text == nullptr || std::memchr(text, 0, bytes) != nullptr) {
      PyErr_Clear();
      refuse("not UTF-8 text, or it holds a NUL\n  Save it in UTF-8.");
    }
    return std::string_view(text, bytes);
  }
  std::string_view at(std::optional<int64_t> column) const { return (*this)[column].value_or(""); }
  int64_t size() const { return PyList_Size(row_.ptr()); }
  bool is_blank_from(int64_t column) const {
    while (column < size() && at(column).find_first_not_of(" \t\x1a") == std::string::npos) {
      ++column;
    }
    return column >= size();
  }

 private:
  py::handle row_;
};

// Where a file has each of the wanted columns, and its first row if that is a header.
struct Columns {
  std::array<std::optional<int64_t>, 3> places;
  int64_t count = 0;
  std::vector<std::string> header;

  // Joined files repeat it.
  bool is_header(const Cells& cells) const {
    for (size_t column = 0; column < header.size(); ++column) {
      const std::string_view cell = cells.at(column);
      if (cell.size() < header[column].size() || graph::to_name(cell) != header[column]) {
        return false;
      }
    }
    return !header.empty();
  }
};

// A loop in Python would take longer than the reader does. Returns the number of rows.
template <class Take>
int64_t take_rows(const py::iterator& rows, const Columns& columns, const Take& take) {
  int64_t count = 0;
  for (const py::handle row : rows) {
    const Cells cells(row);
    if (cells.is_blank_from(0) || columns.is_header(cells)) continue;
    if (!cells.is_blank_from(columns.count)) {
      refuse("{} cells, but the table has {} columns", cells.size(), columns.count);
    }
    take(cells.at(columns.places[0]), cells[columns.places[1]], cells[columns.places[2]]);
    if (++count % 4096 == 0 && PyErr_CheckSignals() != 0) throw py::error_already_set();
  }
  return count;
}

void bind_graph_run(py::module_& module) {
  py::class_<GraphOptions, RunOptions>(module, "GraphOptions")
      .def(py::init())
      .def_readwrite("features", &GraphOptions::features)
      .def_readwrite("layer", &GraphOptions::layer)
      .def_readwrite("layers", &GraphOptions::layers)
      .def_readwrite("hidden", &GraphOptions::hidden)
      .def_readwrite("heads", &GraphOptions::heads)
      .def_readwrite("dropout", &GraphOptions::dropout)
      .def_readwrite("l2", &GraphOptions::l2)
      .def_readwrite("has_usual_rate", &GraphOptions::has_usual_rate)
      .def_readwrite("fanouts", &GraphOptions::fanouts)
      .def_readwrite("batch_nodes", &GraphOptions::batch_nodes)
      .def_readwrite("full_graph", &GraphOptions::full_graph)
      .def_readwrite("directed", &GraphOptions::directed);
  using Cell = std::optional<std::string_view>;
  using Rows = const py::iterator&;
  py::class_<Columns>(module, "Columns")
      .def(py::init<decltype(Columns::places), int64_t, std::vector<std::string>>());
  bind_handle<graph::GraphRun, GraphOptions>(module, "GraphRun")
      .def("feature_rows",
           [](GraphHandle& self) {
             const std::optional<ArrayFile>& features = self.get().data().features();
             return features ? features->shape[0] : 0;
           })
      .def("add_nodes",
           [](GraphHandle& self, Rows rows, const Columns& columns, const std::string& list) {
             return take_rows(rows, columns, [&](std::string_view node, Cell, Cell) {
               self.get().data().add_node(node, list);
             });
           })
      .def("check_list", [](GraphHandle& self) { self.get().data().check_list(); })
      .def("add_edges",
           [](GraphHandle& self, Rows rows, const Columns& columns) {
             return take_rows(rows, columns,
                              [&](std::string_view source, Cell relation, Cell target) {
                                self.get().data().add_edge(source, relation, target.value_or(""));
                              });
           })
      .def("add_labels",
           [](GraphHandle& self, Rows rows, const Columns& columns) {
             return take_rows(rows, columns, [&](std::string_view node, Cell label, Cell split) {
               self.get().data().add_label(node, label.value_or(""), split);
             });
           })
      .def("doubts", [](GraphHandle& self) { return self.get().data().doubts(); })
      .def("finish", [](GraphHandle& self) { self.get().data().finish(); })
      .def("run", of_held(&graph::GraphRun::run), WithoutGil());
  module.def("count_row_numbers", [](Rows rows, const Columns& columns, int64_t limit) {
    int64_t numbers = 0;
    const int64_t all = take_rows(rows, columns, [&](std::string_view node, Cell, Cell) {
      const int64_t number = graph::to_integer(graph::to_name(node)).value_or(-1);
      numbers += number >= 0 && number < limit ? 1 : 0;
    });
    return std::pair(all, numbers);
  });
}

void bind_graph_layers(py::module_& module) {
  using graph::GuestEdges, graph::GuestLayer, graph::GuestPass;
  py::class_<GuestEdges>(module, "GraphEdges")
      .def(py::init<const Tensor&, const std::optional<Tensor>&, int64_t, int64_t>(), WithoutGil());
  py::class_<GuestPass>(module, "GraphPass").def("backward", &GuestPass::backward, AsGuest());
  py::class_<GuestLayer, std::shared_ptr<GuestLayer>>(module, "GraphLayer")
      .def(py::init(
          [](const std::string& kind, std::array<int64_t, 4> sizes, bool compact, bool reorder) {
            const auto [in, out, heads, relations] = sizes;
            return std::make_shared<GuestLayer>(graph::LayerShape{kind, in, out, heads, relations},
                                                graph::Passes{compact, reorder});
          }))
      .def("parameters",
           [](const GuestLayer& self) {
             py::list all;
             for (const auto& [name, shape, spread, centre] : self.layer().parameters()) {
               all.append(py::make_tuple(name, shape, spread, centre));
             }
             return all;
           })
      .def("describe", &GuestLayer::describe, WithoutGil())
      .def("forward", &GuestLayer::forward, AsGuest());
}

}  // namespace

void bind_graph(py::module_& module) {
  bind_graph_run(module);
  bind_graph_layers(module);
}

}  // namespace headrace
