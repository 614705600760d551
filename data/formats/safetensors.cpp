#include "data/formats/safetensors.hpp"

#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>
#include <utility>

#include "data/files.hpp"
#include "data/require.hpp"

namespace cortado::data {
namespace {

using nlohmann::json;

static_assert(std::endian::native == std::endian::little, "the format is little-endian");
constexpr size_t kLengthBytes = sizeof(uint64_t);

// A copy, because tensors in the file need not be aligned.
template <class T>
std::vector<T> elements_of(std::string_view bytes, int64_t count) {
  require(bytes.size() == count * sizeof(T), "it has {} bytes for {} values", bytes.size(), count);
  std::vector<T> elements(count);
  if (count > 0) std::memcpy(elements.data(), bytes.data(), bytes.size());
  return elements;
}

Array read_tensor(const json& entry, const std::string& type, std::string_view data) {
  // The JSON library would cast a fraction, or a number of any size, without a word.
  for (const char* field : {"shape", "data_offsets"}) {
    for (const json& number : entry.at(field)) {
      require(number.is_number_unsigned(), "its {} must be whole numbers from 0 up", field);
    }
  }
  Array array{.sizes = entry.at("shape").get<Dims>()};
  const int64_t count = product(array.sizes);
  const auto [begin, end] = entry.at("data_offsets").get<std::pair<size_t, size_t>>();
  require(begin <= end && end <= data.size(),
          "it lies at bytes {} to {} of {}; the file is cut short or damaged", begin, end,
          data.size());
  const std::string_view bytes = data.substr(begin, end - begin);
  if (type == "F32") {
    array.values = elements_of<float>(bytes, count);
  } else if (type == "F64") {
    const std::vector<double> doubles = elements_of<double>(bytes, count);
    array.values.assign(doubles.begin(), doubles.end());
  } else {
    require(type == "F16" || type == "BF16", "its type is {}; save it as F32, F16 or BF16", type);
    const std::vector<uint16_t> halves = elements_of<uint16_t>(bytes, count);
    array.values.resize(count);
    load_values(Tensor::packed(type == "F16" ? DataType::f16 : DataType::bf16, {count}),
                halves.data(), array.values.data());
  }
  return array;
}

}  // namespace

bool is_safetensors(const std::string& path) { return path.ends_with(".safetensors"); }

Safetensors read_safetensors(const std::string& path) {
  const std::string content = read_file(path, SIZE_MAX);
  const std::string_view bytes = content;
  uint64_t length = 0;
  if (bytes.size() >= kLengthBytes) std::memcpy(&length, bytes.data(), kLengthBytes);
  require(length > 0 && length <= bytes.size() - kLengthBytes,
          "{} is not a safetensors file, or is cut short", path);
  Safetensors file;
  try {
    const auto header = json::parse(bytes.substr(kLengthBytes, length)).get<json::object_t>();
    for (const auto& item : header) {
      const json& entry = item.second;
      if (item.first == "__metadata__") {
        if (!entry.contains("cortado_class_names")) continue;
        json::parse(entry.at("cortado_class_names").get<std::string>()).get_to(file.class_names);
        continue;
      }
      const auto type = entry.at("dtype").get<std::string>();
      if (type.starts_with('I') || type.starts_with('U') || type == "BOOL") continue;
      file.tensors[item.first] = within(fmt::format("{}: tensor \"{}\"", path, item.first), [&] {
        return read_tensor(entry, type, bytes.substr(kLengthBytes + length));
      });
    }
  } catch (const json::exception& error) {
    fail("{} has a damaged header: {}", path, error.what());
  }
  return file;
}

void write_safetensors(const Safetensors& file, const std::string& path) {
  const auto text_of = [](const json& value) {
    return value.dump(-1, ' ', false, json::error_handler_t::replace);
  };
  json header;
  header["__metadata__"] = {{"format", "pt"}, {"cortado_class_names", text_of(file.class_names)}};
  size_t end = 0;
  for (const auto& [name, array] : file.tensors) {
    const size_t begin = std::exchange(end, end + array.values.size() * sizeof(float));
    header[name] = {{"dtype", "F32"}, {"shape", array.sizes}, {"data_offsets", {begin, end}}};
  }
  std::string text = text_of(header);
  text.resize((text.size() + 7) / 8 * 8, ' ');  // aligns the data, for readers that map it
  const uint64_t length = text.size();
  std::string bytes(reinterpret_cast<const char*>(&length), kLengthBytes);
  bytes.reserve(kLengthBytes + length + end);
  bytes += text;
  for (const auto& [name, array] : file.tensors) {
    bytes.append(reinterpret_cast<const char*>(array.values.data()),
                 array.values.size() * sizeof(float));
  }
  write_file(path, bytes);
}

}  // namespace cortado::data
