#include "data/formats/safetensors.hpp"

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "cortado/require.hpp"
#include "data/files.hpp"
#include "data/formats/mistaken_files.hpp"
#include "data/outputs.hpp"
#include "data/unicode.hpp"

namespace cortado::data {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

static_assert(std::endian::native == std::endian::little, "the format is little-endian");
constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr size_t kMaxHeaderBytes = 100'000'000;  // the format's own limit
constexpr const char* kExtension = ".safetensors";
constexpr const char* kIndexExtension = ".index.json";
constexpr const char* kMetadata = "__metadata__";

// One file, of which only the header is held.
class Shard {
 public:
  explicit Shard(const std::string& path) : path_(path), file_(path, std::ios::binary) {
    require(file_.is_open(), "cannot read {}: {}", path, std::strerror(errno));
    require_not_output(path);
    std::error_code unknown;
    const size_t size = fs::file_size(path, unknown);
    uint64_t length = 0;
    file_.read(reinterpret_cast<char*>(&length), kLengthBytes);
    if (unknown || !file_ || length == 0 ||
        length > std::min(size - kLengthBytes, kMaxHeaderBytes)) {
      refuse_mistaken_file(path);
      fail("{} is not a safetensors file, or is cut short", path);
    }
    data_start_ = kLengthBytes + length;
    data_bytes_ = size - data_start_;
    header_ = json::parse(elements_at<char>(kLengthBytes, length)).get<json::object_t>();
  }

  void read_metadata(Safetensors& into) const {
    const auto found = header_.find(kMetadata);
    if (found == header_.end() || found->second.is_null()) return;
    into.metadata.merge(found->second.get<std::map<std::string, std::string>>());
  }

  void read_tensors(Safetensors& into) {
    for (const auto& item : header_) {
      const std::string& name = item.first;
      if (name == kMetadata) continue;
      within(fmt::format("{}: tensor \"{}\"", path_, name), [&] {
        std::optional<Array> array = read_tensor(name, item.second);
        require(!array || into.tensors.emplace(name, std::move(*array)).second,
                "another shard has it too; keep only one model's shards in the folder");
      });
    }
  }

 private:
  template <class T>
  std::vector<T> elements_at(size_t start, size_t count) {
    std::vector<T> elements(count);
    file_.seekg(static_cast<std::streamoff>(start));
    file_.read(reinterpret_cast<char*>(elements.data()), count * sizeof(T));
    require(file_.good(), "cannot read all of {}", path_);
    return elements;
  }

  std::optional<Array> read_tensor(const std::string& name, const json& entry) {
    // The JSON library would cast a fraction, or a number of any size, without a word.
    for (const char* field : {"shape", "data_offsets"}) {
      for (const json& number : entry.at(field)) {
        require(number.is_number_unsigned(), "its {} must be whole numbers from 0 up", field);
      }
    }
    const auto span = entry.at("data_offsets").get<std::pair<size_t, size_t>>();
    require(span.first <= span.second && span.second <= data_bytes_,
            "it lies at bytes {} to {} of {}; the file is cut short or damaged", span.first,
            span.second, data_bytes_);
    const auto type = entry.at("dtype").get<std::string>();
    // Integer weights are quantised, and a net would run without them.
    const bool integers = type.starts_with('I') || type.starts_with('U') || type == "BOOL";
    if (integers && !name.ends_with("weight")) return std::nullopt;

    Array array{.sizes = entry.at("shape").get<Dims>()};
    const int64_t count = product(array.sizes);
    const auto elements = [&]<class T>(T) {
      const size_t bytes = span.second - span.first;
      require(bytes == count * sizeof(T), "it has {} bytes for {} values", bytes, count);
      return elements_at<T>(data_start_ + span.first, count);
    };
    if (type == "F32") {
      array.values = elements(float());
    } else if (type == "F64") {
      const std::vector<double> doubles = elements(double());
      array.values.assign(doubles.begin(), doubles.end());
    } else {
      require(type == "F16" || type == "BF16", "its type is {}; save it as F32, F16 or BF16", type);
      const std::vector<uint16_t> halves = elements(uint16_t());
      array.values.resize(count);
      load_values(Tensor::packed(type == "F16" ? DataType::f16 : DataType::bf16, {count}),
                  halves.data(), array.values.data());
    }
    return array;
  }

  std::string path_;
  std::ifstream file_;
  json::object_t header_;
  size_t data_start_ = 0, data_bytes_ = 0;
};

Safetensors read_shards(const std::string& path, bool with_tensors) {
  Safetensors model;
  for (const std::string& file : safetensors_files(path)) {
    try {
      Shard shard(file);
      shard.read_metadata(model);
      if (with_tensors) shard.read_tensors(model);
    } catch (const json::exception& error) {
      fail("{} has a damaged header: {}", file, error.what());
    }
  }
  return model;
}

using Files = std::set<std::string>;

Files files_ending_in(const fs::path& folder, const char* extension) {
  Files files;
  std::error_code error;
  for (fs::directory_iterator entry(folder.empty() ? "." : folder, error), end;
       !error && entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (!name.starts_with('.') && name.ends_with(extension)) files.insert(folder / name);
  }
  return files;
}

Files shards_in_index(const fs::path& index) {
  Files shards;
  try {
    const json content = json::parse(read_file(index, kMaxHeaderBytes));
    for (const json& file : content.at("weight_map")) {
      const auto name = file.get<std::string>();
      require(name.find('/') == std::string::npos, "{} names {}, which is not beside it",
              index.string(), name);
      shards.insert(fs::path(index).replace_filename(name));
    }
  } catch (const json::exception& error) {
    refuse_mistaken_file(index);
    fail("{} is not an index of shards: {}", index.string(), error.what());
  }
  return shards;
}

// The set that a name such as model-00002-of-00003.safetensors belongs to, or else the file alone.
Files shards_by_name(const fs::path& path) {
  constexpr size_t kDigits = 5, kOf = 4;
  std::string name = path.filename();
  const size_t of = name.rfind("-of-");
  const auto is_number = [&](size_t at) {
    return name.find_first_not_of("0123456789", at) >= at + kDigits && at + kDigits <= name.size();
  };
  if (of == std::string::npos || of < kDigits || !is_number(of - kDigits) || !is_number(of + kOf)) {
    return {path};
  }
  Files shards;
  for (int i = 0, count = std::stoi(name.substr(of + kOf, kDigits)); i <= count; ++i) {
    name.replace(of - kDigits, kDigits, fmt::format("{:0{}}", i, kDigits));
    const std::string shard = path.parent_path() / name;
    if (i > 0 || path_exists(shard)) shards.insert(shard);  // a few writers count from 0
  }
  return shards;
}

Files shards_with(const fs::path& path) {
  const std::string quoted = '"' + path.filename().string() + '"';
  for (const std::string& index : files_ending_in(path.parent_path(), kIndexExtension)) {
    const bool names_it =
        read_start(index, kMaxHeaderBytes).value_or("").find(quoted) != std::string::npos;
    if (names_it) return shards_in_index(index);
  }
  return shards_by_name(path);
}

Files shards_in_folder(const std::string& folder) {
  const Files files = files_ending_in(folder, kExtension);
  require(!files.empty(), "{} is a folder that holds no {} file; name the file of weights", folder,
          kExtension);
  Files shards = shards_with(*files.begin());
  for (const std::string& file : files) {
    require(shards.contains(file), "{} holds several models, such as {} and {}; name one", folder,
            *files.begin(), file);
  }
  return shards;
}

void require_utf8(const std::string& text) {
  require(is_utf8(text), "\"{:.200}\" is not UTF-8, which safetensors cannot hold; rename it",
          text);
}

}  // namespace

bool has_safetensors_name(const std::string& path) { return path.ends_with(kExtension); }

bool is_safetensors(const std::string& path) {
  std::error_code ignored;
  if (has_safetensors_name(path) || path.ends_with(kIndexExtension) ||
      fs::is_directory(path, ignored)) {
    return true;
  }
  // The length's high bytes, and the header's first.
  const std::string start = read_start(path, kLengthBytes + 1).value_or("");
  return start.size() > kLengthBytes && start.ends_with(std::string_view("\0\0\0\0{", 5));
}

std::vector<std::string> safetensors_files(const std::string& path) {
  if (!path_exists(path)) return {path};  // as its reader will say
  std::error_code ignored;
  const Files files = fs::is_directory(path, ignored)   ? shards_in_folder(path)
                      : path.ends_with(kIndexExtension) ? shards_in_index(path)
                                                        : shards_with(path);
  for (const std::string& file : files) {
    require(path_exists(file), "{} is in {} shards, but {} is missing; put them all in one folder",
            path, files.size(), file);
  }
  return {files.begin(), files.end()};
}

Safetensors read_safetensors(const std::string& path) { return read_shards(path, true); }

std::map<std::string, std::string> read_safetensors_metadata(const std::string& path) {
  return read_shards(path, false).metadata;
}

void write_safetensors(const Safetensors& file, const std::string& path) {
  json header;
  header[kMetadata]["format"] = "pt";
  size_t end = 0;
  within(path, [&] {
    for (const auto& [key, value] : file.metadata) {
      require_utf8(key);
      require_utf8(value);
      header[kMetadata][key] = value;
    }
    for (const auto& [name, array] : file.tensors) {
      require_utf8(name);
      require(name != kMetadata, "the format keeps the name {} for itself; rename it", name);
      const size_t begin = std::exchange(end, end + array.values.size() * sizeof(float));
      header[name] = {{"dtype", "F32"}, {"shape", array.sizes}, {"data_offsets", {begin, end}}};
    }
  });
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');  // aligns the data, for readers that map it
  const uint64_t length = text.size();
  require(length <= kMaxHeaderBytes, "the header of {} would pass the format's limit of 100 MB",
          path);
  std::string bytes(reinterpret_cast<const char*>(&length), kLengthBytes);
  bytes.reserve(kLengthBytes + length + end);
  bytes += text;
  for (const auto& [name, array] : file.tensors) {
    bytes.append(reinterpret_cast<const char*>(array.values.data()),
                 array.values.size() * sizeof(float));
  }
  write_file(path, bytes);
}

std::string to_json_list(const std::vector<std::string>& names) {
  std::ranges::for_each(names, require_utf8);
  return json(names).dump();
}

std::vector<std::string> parse_json_list(const std::string& text) {
  try {
    return json::parse(text).get<std::vector<std::string>>();
  } catch (const json::exception& error) {
    fail("a list in the metadata is damaged: {}", error.what());
  }
}

}  // namespace cortado::data
