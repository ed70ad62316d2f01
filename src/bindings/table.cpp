#include "table/table.h"

#include "bindings/tensors.h"
#include "table/row_adam.h"

namespace headrace {

void bind_table(py::module_& module) {
  using Path = std::filesystem::path;
  using Size = std::optional<int64_t>;
  py::class_<TableOptions>(module, "TableOptions").def(py::init<Size, Size, std::optional<Path>>());
  py::class_<Table>(module, "Table")
      .def_static(
          "of_tensor",
          [](const Tensor& rows, const TableOptions& options) {
            return std::make_unique<Table>(rows, options);
          },
          AsGuest())
      .def_static(
          "of_file",
          [](const Path& path, const std::optional<std::string>& name,
             const TableOptions& options) {
            return std::make_unique<Table>(open_array(path, name), options);
          },
          AsGuest())
      .def_static("of_zeros",
                  [](const Shape& shape, const Tensor& like, const TableOptions& options) {
                    return std::make_unique<Table>(shape, like.scalar_type(), options);
                  })
      .def_property_readonly("shape", [](const Table& self) { return self.shape_of(self.size()); })
      .def_property_readonly("type", [](const Table& self) { return name_of(self.type()); })
      .def_property_readonly("capacity", &Table::capacity)
      .def_property_readonly("has_changed", &Table::has_changed)
      .def_property("oldest_row", &Table::oldest_row, &Table::set_oldest_row)
      .def("stats",
           [](const Table& self) {
             const TableCounters& counters = self.counters();
             return std::map<std::string, int64_t>{
                 {"ram_bytes", self.ram_bytes()},
                 {"disk_bytes", self.is_in_ram() ? 0 : self.capacity() * self.row_bytes()},
                 {"hits", counters.hits},
                 {"misses", counters.misses},
                 {"transfers", counters.transfers},
                 {"read_bytes", counters.read_bytes},
                 {"written_bytes", counters.written_bytes}};
           })
      .def(
          "gather", [](Table& self, const Tensor& indices) { return self.gather(indices); },
          AsGuest())
      .def("prefetch", &Table::prefetch, AsGuest())
      .def("write", &Table::write, AsGuest())
      .def(
          "add",
          [](Table& self, const Tensor& indices, const Tensor& values,
             std::variant<int64_t, double> alpha) {
            std::visit([&](auto factor) { self.add(indices, values, factor); }, alpha);
          },
          AsGuest())
      .def("append", &Table::append, AsGuest())
      .def("save", &Table::save, AsGuest())
      .def("flush", &Table::flush, AsGuest())
      .def(
          "update",
          [](Table& self, Table& moments, const Tensor& indices, const Tensor& gradients,
             int64_t step, std::array<double, 5> rates) {
            const auto [rate, decay, beta1, beta2, epsilon] = rates;
            update_rows(self, moments, indices, gradients,
                        {step, rate, decay, 1, 0, beta1, beta2, epsilon});
          },
          AsGuest());
}

}  // namespace headrace
