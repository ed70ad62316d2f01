#include "bindings/bindings.h"
#include "infer/embedder.h"

namespace headrace {
namespace {

Medium make_medium(Modality modality, int64_t height, int64_t width, const std::string& digest) {
  Medium medium{{modality, height, width}};
  HEADRACE_CHECK(digest.size() == medium.digest.size(), "a digest has {} bytes",
                 medium.digest.size());
  std::ranges::copy(digest, medium.digest.begin());
  return medium;
}

void bind_embedder(py::module_& module) {
  py::enum_<Pooling>(module, "Pooling")
      .value("mean", Pooling::kMean)
      .value("cls", Pooling::kFirst)
      .value("max", Pooling::kMax)
      .value("last", Pooling::kLast);
  using Self = const Handle<Embedder>&;
  bind_handle<Embedder, ServingOptions, Pooling, bool>(module, "Embedder")
      .def("plan", [](Self self) { return self.get().plan_json(); })
      .def("statistics", [](Self self) { return self.get().statistics(); })
      .def("embed", [](Self self, const std::vector<std::vector<TokenId>>& texts) {
        std::vector<float> vectors;
        {
          const py::gil_scoped_release unlocked;
          vectors = self.get().embed(texts);
        }
        return py::bytes(reinterpret_cast<const char*>(vectors.data()),
                         std::span(vectors).size_bytes());
      });
}

}  // namespace

void bind_media(py::module_& module) {
  py::enum_<Modality>(module, "Modality")
      .value("image", Modality::kImage)
      .value("audio", Modality::kAudio)
      .value("text", Modality::kText);
  py::class_<Medium>(module, "Medium")
      .def(py::init(&make_medium))
      .def_readonly("modality", &Medium::modality)
      .def_readonly("height", &Medium::height)
      .def_readonly("width", &Medium::width)
      .def_property_readonly(
          "digest",
          [](const Medium& self) { return py::bytes(self.digest.data(), self.digest.size()); })
      .def_readwrite("first_token", &Medium::first_token)
      .def_readwrite("mean", &Medium::mean)
      .def_readwrite("deviation", &Medium::deviation)
      .def_readwrite("number", &Medium::number)
      .def_property("content", nullptr, [](Medium& self, std::string bytes) {
        self.content = std::make_shared<const std::string>(std::move(bytes));
      });
  py::class_<Encoder>(module, "EncoderShape")
      .def_readonly("family", &Encoder::family)
      .def_property_readonly("size", [](const Encoder& self) { return self.geometry.size; })
      .def_property_readonly("multiple", [](const Encoder& self) { return self.geometry.multiple; })
      .def_property_readonly(
          "max_samples",
          [](const Encoder& self) { return self.geometry.max_rows * self.geometry.patch; })
      .def("tokens", [](const Encoder& self, int64_t height, int64_t width) {
        Medium medium{{self.modality, height, width}};
        self.measure(medium);
        return medium.tokens;
      });
  bind_embedder(module);
}

}  // namespace headrace
