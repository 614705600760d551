// NetSpec, and the layers' schemas from which cortado/_layers.py and its types are made.
#include "framework/spec.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "apps/python/module.hpp"
#include "framework/net/recording/recorder.hpp"
#include "framework/spec/schema.hpp"

namespace cortado::python {
namespace {

using namespace framework;

// Its name, whether it is repeated, its kind, and the names of its values if it is an enum.
nb::tuple describe(const google::protobuf::FieldDescriptor& field) {
  std::vector<std::string> values;
  for (int i = 0; field.enum_type() != nullptr && i < field.enum_type()->value_count(); ++i)
    values.emplace_back(field.enum_type()->value(i)->name());
  const std::string kind(field.message_type() != nullptr ? field.message_type()->name()
                                                         : field.cpp_type_name());
  return nb::make_tuple(std::string(field.name()), field.is_repeated(), kind, values);
}

// For each type: its name, its word, how many tops it has by default, and its fields.
nb::list layer_schemas() {
  nb::list schemas;
  for (const std::string& type : layer_types()) {
    const LayerSchema schema = schema_of(type);
    nb::list fields;
    for (const LayerField& field : schema.fields) fields.append(describe(*field.field));
    schemas.append(nb::make_tuple(type, schema.word, schema.top_count, fields));
  }
  return schemas;
}

}  // namespace

void define_spec(nb::module_& module) {
  module.def("layer_schemas", layer_schemas);
  nb::class_<Top>(module, "Top").def_ro("name", &Top::name).def_ro("sizes", &Top::sizes);
  nb::class_<NetSpec>(module, "NetSpec")
      .def(nb::init<std::string>())
      .def("add", &NetSpec::add)
      .def("top", &NetSpec::operator[])
      .def("prototxt", &NetSpec::prototxt);
}

}  // namespace cortado::python
