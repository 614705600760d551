#include "plan/text.hpp"

#include <algorithm>
#include <charconv>

#include "cortado/require.hpp"

namespace cortado {
namespace {

constexpr const char* kTypeNames[] = {"none", "f32", "f16", "bf16", "u8", "i32"};

template <class Number>
Number parse_number(std::string_view text, const char* kind) {
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  require(error == std::errc() && end == text.data() + text.size(), "'{}' is not {}", text, kind);
  return value;
}

}  // namespace

std::string join(const Dims& values, char separator) {
  std::string text;
  for (const int64_t value : values) {
    if (!text.empty()) text += separator;
    text += std::to_string(value);
  }
  return text;
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> pieces;
  for (size_t start = 0; !text.empty() && start <= text.size();) {
    const size_t end = std::min(text.find(separator, start), text.size());
    pieces.emplace_back(text.substr(start, end - start));
    start = end + 1;
  }
  return pieces;
}

int64_t parse_integer(std::string_view text) { return parse_number<int64_t>(text, "an integer"); }
float parse_float(std::string_view text) { return parse_number<float>(text, "a number"); }

Dims parse_dims(std::string_view text, char separator) {
  Dims values;
  for (const std::string& piece : split(text, separator)) values.push_back(parse_integer(piece));
  return values;
}

std::string to_string(DataType type) { return kTypeNames[static_cast<int>(type)]; }
std::string to_string(const Dims& sizes) { return sizes.empty() ? "scalar" : join(sizes, 'x'); }

std::string to_string(const Tensor& tensor) {
  if (!tensor) return "none";
  std::string text = to_string(tensor.type) + "[" + join(tensor.sizes, 'x') + "]";
  // Exact strides, so that a parsed line is the same problem to every engine.
  const bool sized = std::ranges::all_of(tensor.sizes, [](int64_t size) { return size >= 0; });
  if (!sized || tensor.strides != Tensor::packed(tensor.type, tensor.sizes).strides) {
    const bool nhwc =
        sized && tensor.strides == Tensor::channels_last(tensor.type, tensor.sizes).strides;
    text += ":" + (nhwc ? "nhwc" : join(tensor.strides, ','));
  }
  if (tensor.alignment() < 16) text += "@" + std::to_string(tensor.alignment());
  return text;
}

Tensor parse_tensor(std::string_view text) {
  const size_t open = text.find('[');
  const size_t close = text.find(']');
  const auto* type = std::ranges::find(kTypeNames, text.substr(0, open));
  require(open < close && close != std::string_view::npos && type != std::end(kTypeNames) &&
              type != std::begin(kTypeNames),
          "'{}' is not a tensor; write one like f32[8x3] or bf16[8x64x56x56]:nhwc", text);
  const auto data_type = static_cast<DataType>(type - std::begin(kTypeNames));
  const Dims sizes = parse_dims(text.substr(open + 1, close - open - 1), 'x');

  const size_t at = std::min(text.find('@', close), text.size());
  const std::string_view layout = text.substr(close + 1, at - close - 1);
  require(layout.empty() || layout[0] == ':', "'{}' needs a colon before its layout", text);
  Tensor tensor = layout.empty() || layout == ":nchw" ? Tensor::packed(data_type, sizes)
                  : layout == ":nhwc"
                      ? Tensor::channels_last(data_type, sizes)
                      : Tensor::strided(data_type, sizes, parse_dims(layout.substr(1), ','));
  if (at < text.size()) {
    tensor.buffer_alignment = parse_number<int>(text.substr(at + 1), "an alignment in bytes");
  }
  return tensor;
}

}  // namespace cortado
