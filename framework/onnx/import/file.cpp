#include "framework/onnx/import/file.hpp"

#include <google/protobuf/io/coded_stream.h>

#include <algorithm>
#include <charconv>
#include <climits>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "data/files.hpp"
#include "framework/log.hpp"
#include "framework/onnx/schema.pb.h"

namespace cortado::framework::onnx {
namespace {

namespace fs = std::filesystem;
using onnx_schema::TensorProto;

constexpr int64_t kNewestOpset = 29;
constexpr int kMaxNesting = 32;
constexpr int kMaxOperators = 100'000;
constexpr int64_t kMaxStoredValues = int64_t{1} << 32;

bool is_real(int type) {
  return type == TensorProto::FLOAT || type == TensorProto::FLOAT16 ||
         type == TensorProto::BFLOAT16 || type == TensorProto::DOUBLE;
}

size_t bytes_per_value(int type) {
  static const std::map<int, size_t> kBytes = {
      {TensorProto::FLOAT, 4},  {TensorProto::FLOAT16, 2}, {TensorProto::BFLOAT16, 2},
      {TensorProto::DOUBLE, 8}, {TensorProto::BOOL, 1},    {TensorProto::INT8, 1},
      {TensorProto::UINT8, 1},  {TensorProto::INT32, 4},   {TensorProto::INT64, 8}};
  require(kBytes.contains(type),
          "its element type is number {}; only floats of 16 bits or more, bool, int8, uint8, int32 "
          "and int64 are supported",
          type);
  return kBytes.at(type);
}

template <class Stored, class Kept>
void unpack(const std::string& bytes, std::vector<Kept>& into) {
  into.resize(bytes.size() / sizeof(Stored));
  for (size_t i = 0; i < into.size(); ++i) {
    Stored value;
    std::memcpy(&value, &bytes[i * sizeof(Stored)], sizeof(Stored));
    into[i] = static_cast<Kept>(value);  // NOLINT(bugprone-signed-char-misuse): int8 is a number
  }
}

void unpack(const std::string& bytes, int type, Constant& into) {
  if (type == TensorProto::FLOAT) return unpack<float>(bytes, into.floats);
  if (type == TensorProto::DOUBLE) return unpack<double>(bytes, into.floats);
  if (type == TensorProto::INT64) return unpack<int64_t>(bytes, into.integers);
  if (type == TensorProto::INT32) return unpack<int32_t>(bytes, into.integers);
  if (type == TensorProto::INT8) return unpack<int8_t>(bytes, into.integers);
  if (into.whole) return unpack<uint8_t>(bytes, into.integers);
  into.floats.resize(bytes.size() / 2);
  if (into.floats.empty()) return;
  const DataType half = type == TensorProto::FLOAT16 ? DataType::f16 : DataType::bf16;
  load_values(Tensor::packed(half, {into.count()}), bytes.data(), into.floats.data());
}

class TensorReader {
 public:
  explicit TensorReader(const std::string& model) : folder_(fs::absolute(model).parent_path()) {}

  Constant read(const TensorProto& tensor) {
    const int type = tensor.data_type();
    Constant constant{.sizes = {tensor.dims().begin(), tensor.dims().end()},
                      .whole = !is_real(type)};
    const auto fits = [](int64_t size) { return size >= 0 && size <= INT_MAX; };
    require(constant.sizes.size() <= kMaxRank && std::ranges::all_of(constant.sizes, fits),
            "its shape is {}; the limits are {} axes, of up to {} each", to_string(constant.sizes),
            kMaxRank, INT_MAX);
    const int64_t count = product(constant.sizes);
    require(count <= INT_MAX && (total_ += count) <= kMaxStoredValues,
            "it has {} values; the limits are {} a tensor and {} a model", count, INT_MAX,
            kMaxStoredValues);
    const size_t bytes = count * bytes_per_value(type);
    if (tensor.data_location() == TensorProto::EXTERNAL) {
      unpack(external_bytes(tensor, bytes), type, constant);
    } else if (tensor.has_raw_data()) {
      require(tensor.raw_data().size() == bytes, "it has {} bytes, but its shape needs {}",
              tensor.raw_data().size(), bytes);
      unpack(tensor.raw_data(), type, constant);
    } else {
      read_fields(tensor, constant);
    }
    require(constant.count() == count, "it has {} values, but its shape {} needs {}",
            constant.count(), to_string(constant.sizes), count);
    return constant;
  }

 private:
  static void read_fields(const TensorProto& tensor, Constant& into) {
    const int type = tensor.data_type();
    const auto copy = [](const auto& from, auto& to) { to.assign(from.begin(), from.end()); };
    if (type == TensorProto::FLOAT) return copy(tensor.float_data(), into.floats);
    if (type == TensorProto::DOUBLE) return copy(tensor.double_data(), into.floats);
    if (type == TensorProto::INT64) return copy(tensor.int64_data(), into.integers);
    if (into.whole) return copy(tensor.int32_data(), into.integers);
    std::string halves;
    for (const int32_t bits : tensor.int32_data())
      halves += {static_cast<char>(bits), static_cast<char>(bits >> 8)};
    unpack(halves, type, into);
  }

  std::string external_bytes(const TensorProto& tensor, size_t bytes) const {
    std::map<std::string, std::string> entries;
    for (const auto& entry : tensor.external_data()) entries[entry.key()] = entry.value();
    const auto number = [&](const std::string& key, uint64_t value) {
      if (!entries.contains(key)) return value;
      const std::string& text = entries.at(key);
      const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
      require(error == std::errc() && end == text.data() + text.size(),
              "the {} of its external data is \"{}\", which is no whole number", key, text);
      return value;
    };
    const std::string& location = entries["location"];
    const fs::path name = fs::path(location).lexically_normal(), path = folder_ / name;
    std::error_code error;
    require(
        !name.empty() && !name.has_parent_path() && location.find('\0') == std::string::npos &&
            !fs::is_symlink(path, error),
        "its external data is \"{}\", but must be a file in the model's own folder, and no link",
        location);
    require(fs::is_regular_file(path, error),
            "there is no file {}; copy it there along with the model", path.string());
    const uint64_t offset = number("offset", 0), size = fs::file_size(path, error);
    require(number("length", bytes) == bytes, "it has {} bytes, but its shape needs {}",
            entries["length"], bytes);
    require(!error && offset <= size && bytes <= size - offset,
            "{} is cut short: it has {} bytes, but {} are needed from {} on", path.string(), size,
            bytes, offset);
    std::string data(bytes, '\0');
    std::ifstream file(path, std::ios::binary);
    file.seekg(static_cast<std::streamoff>(offset));
    require(file.read(data.data(), std::ssize(data)).good(), "cannot read {}", path.string());
    return data;
  }

  fs::path folder_;
  int64_t total_ = 0;
};

// Graphs and lists of strings come out empty. No supported operator takes them.
Attribute attribute_of(const onnx_schema::AttributeProto& given, TensorReader& tensors) {
  using Kind = onnx_schema::AttributeProto;
  Constant values;
  if (given.type() == Kind::TENSOR) {
    values = tensors.read(given.t());
  } else if (given.type() == Kind::FLOAT) {
    values.floats = {given.f()};
  } else if (given.type() == Kind::FLOATS) {
    values.sizes = {given.floats_size()};
    values.floats.assign(given.floats().begin(), given.floats().end());
  } else if (given.type() == Kind::INT) {
    values = {.whole = true, .integers = {given.i()}};
  } else if (given.type() == Kind::INTS) {
    values = {.sizes = {given.ints_size()}, .whole = true};
    values.integers.assign(given.ints().begin(), given.ints().end());
  } else {
    return {.text = given.s()};
  }
  return {.values = std::make_shared<Constant>(std::move(values))};
}

bool is_standard(const std::string& domain) { return domain.empty() || domain == "ai.onnx"; }

Operator operator_of(const onnx_schema::NodeProto& node, TensorReader& tensors) {
  Operator op{.type = (is_standard(node.domain()) ? "" : node.domain() + ".") + node.op_type(),
              .name = node.name().empty() && node.output_size() > 0 ? node.output(0) : node.name(),
              .inputs = {node.input().begin(), node.input().end()},
              .outputs = {node.output().begin(), node.output().end()}};
  for (const auto& attribute : node.attribute()) {
    op.attributes[attribute.name()] = within(fmt::format("{} \"{}\"", op.type, op.name),
                                             [&] { return attribute_of(attribute, tensors); });
  }
  return op;
}

std::vector<Extent> shape_of(const onnx_schema::ValueInfoProto& info) {
  std::vector<Extent> shape;
  for (const auto& dim : info.type().tensor_type().shape().dim())
    shape.push_back({std::max<int64_t>(dim.dim_value(), 0), dim.dim_param()});
  return shape;
}

GraphInput input_of(const onnx_schema::ValueInfoProto& info) {
  const int type = info.type().tensor_type().elem_type();
  require(info.type().tensor_type().has_shape(), "it must be a tensor, and state its axes");
  require(type != TensorProto::DOUBLE, "it is float64, and nets compute in float32 at most");
  bytes_per_value(type);
  return {info.name(), shape_of(info), !is_real(type)};
}

onnx_schema::ModelProto parse_file(const std::string& path) {
  const std::string bytes = data::read_file(path, INT_MAX);
  google::protobuf::io::CodedInputStream stream(reinterpret_cast<const uint8_t*>(bytes.data()),
                                                static_cast<int>(bytes.size()));
  stream.SetRecursionLimit(kMaxNesting);
  onnx_schema::ModelProto model;
  require(model.ParseFromCodedStream(&stream) && model.graph().output_size() > 0 &&
              model.opset_import_size() > 0,
          "{} is not an ONNX model, is cut short, or nests more than {} deep", path, kMaxNesting);
  return model;
}

OperatorGraph graph_of(onnx_schema::ModelProto& model, TensorReader& tensors) {
  onnx_schema::GraphProto& given = *model.mutable_graph();
  OperatorGraph graph{.name = given.name()};
  for (const auto& set : model.opset_import()) {
    if (is_standard(set.domain())) graph.opset = set.version();
  }
  require(graph.opset <= kNewestOpset,
          "its opset is {}, and the newest that is known is {}; export it with that one",
          graph.opset, kNewestOpset);
  require(given.node_size() <= kMaxOperators, "it has {} nodes; the limit is {}", given.node_size(),
          kMaxOperators);
  require(given.sparse_initializer().empty(), "it has sparse weights; store them as dense ones");
  for (TensorProto& tensor : *given.mutable_initializer()) {
    Constant constant =
        within(fmt::format("tensor \"{}\"", tensor.name()), [&] { return tensors.read(tensor); });
    if (!constant.whole) constant.source = tensor.name();
    graph.stored[tensor.name()] = std::make_shared<Constant>(std::move(constant));
    std::string().swap(*tensor.mutable_raw_data());
  }
  for (const auto& input : given.input()) {
    if (graph.stored.contains(input.name())) continue;
    graph.inputs.push_back(
        within(fmt::format("input \"{}\"", input.name()), [&] { return input_of(input); }));
  }
  for (const auto& node : given.node()) graph.operators.push_back(operator_of(node, tensors));
  for (const auto& output : given.output()) graph.outputs.push_back(output.name());
  for (const auto& info : given.value_info()) {
    if (info.type().tensor_type().has_shape()) graph.stated_shapes[info.name()] = shape_of(info);
  }
  for (const auto& entry : model.metadata_props()) graph.metadata[entry.key()] = entry.value();
  return graph;
}

}  // namespace

OperatorGraph read_graph(const std::string& path) {
  onnx_schema::ModelProto model = parse_file(path);
  TensorReader tensors(path);
  return within(path, [&] { return graph_of(model, tensors); });
}

}  // namespace cortado::framework::onnx
