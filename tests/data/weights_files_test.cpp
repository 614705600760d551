// The containers that weights come in, and the files that are given in their place.
#include <thread>

#include "data/files.hpp"
#include "data/formats/hdf5.hpp"
#include "data/formats/mistaken_files.hpp"
#include "data/formats/safetensors.hpp"
#include "support/scratch.hpp"

namespace cortado::data {
namespace {

using namespace std::string_literals;
using test::expect_error;
using test::put_file;

class WeightsFiles : public testing::Test {
 protected:
  static std::string put_raw(const std::string& header, const std::string& bytes) {
    const uint64_t length = header.size();
    return put_file("raw", std::string(reinterpret_cast<const char*>(&length), 8) + header + bytes);
  }

 private:
  test::ScratchFolder folder_;
};

TEST_F(WeightsFiles, SizesAndOffsetsMustBeWholeNumbers) {
  const auto read = [](const std::string& shape, const std::string& end) {
    return read_safetensors(put_raw(
        R"({"w":{"dtype":"F32","shape":[)" + shape + R"(],"data_offsets":[0,)" + end + "]}}",
        "four"));
  };
  EXPECT_EQ(read("1", "4").tensors.at("w").sizes, Dims{1});
  for (const char* number : {"1e30", "1.5", "-1"}) {
    expect_error([&] { read(number, "4"); }, "shape must be whole numbers");
    expect_error([&] { read("1", number); }, "data_offsets must be whole numbers");
  }
}

TEST_F(WeightsFiles, QuantisedWeightsAreNotPassedOver) {
  put_raw(R"({"fc.weight":{"dtype":"I8","shape":[4],"data_offsets":[0,4]}})", "four");
  expect_error([] { read_safetensors("raw"); }, "its type is I8");
}

TEST_F(WeightsFiles, SafetensorsAreToldByContentAndKeepTheirMetadata) {
  const std::vector<std::string> names = {"größe", "a\"\n"};
  write_safetensors({{{"w", {{1}, {2}}}}, {{"names", to_json_list(names)}}}, "model.bin");
  EXPECT_TRUE(is_safetensors("model.bin"));
  EXPECT_FALSE(is_safetensors(put_file("other.bin", "123456789{")));
  const std::string whole = read_file("model.bin");
  const auto metadata =
      read_safetensors_metadata(put_file("head", whole.substr(0, whole.size() - 4)));
  EXPECT_EQ(metadata.at("format"), "pt");
  EXPECT_EQ(parse_json_list(metadata.at("names")), names);

  expect_error([] { to_json_list({"caf\xe9"}); }, "not UTF-8");
  expect_error([] { write_safetensors({{{"caf\xe9", {{1}, {2}}}}}, "out"); }, "not UTF-8");
  expect_error([] { write_safetensors({{}, {{"name", "caf\xe9"}}}, "out"); }, "not UTF-8");
  EXPECT_FALSE(path_exists("out"));
}

TEST_F(WeightsFiles, ShardsAreFoundFromAnyOfTheirNames) {
  std::filesystem::create_directory("m");
  const std::string first = "m/w-00001-of-00002.safetensors",
                    second = "m/w-00002-of-00002.safetensors";
  write_safetensors({{{"a", {{1}, {1}}}}}, first);
  write_safetensors({{{"b", {{1}, {2}}}}}, second);
  const auto expect_whole = [](const std::string& path) {
    EXPECT_TRUE(is_safetensors(path)) << path;
    const Safetensors model = read_safetensors(path);
    ASSERT_EQ(model.tensors.size(), 2) << path;
    EXPECT_EQ(model.tensors.at("b").values, std::vector<float>{2});
  };
  for (const std::string& path : {first, second, "m"s, "m/"s}) expect_whole(path);

  std::filesystem::rename(second, "m/rest.safetensors");
  expect_error([&] { read_safetensors(first); }, second + " is missing");
  const std::string index =
      put_file("m/w.safetensors.index.json",
               R"({"weight_map": {"a": "w-00001-of-00002.safetensors", "b": "rest.safetensors"}})");
  for (const std::string& path : {index, first, "m/rest.safetensors"s, "m"s}) expect_whole(path);

  write_safetensors({}, "m/other.safetensors");
  expect_error([] { read_safetensors("m"); }, "several models");
  put_file(index, R"({"weight_map": {"a": "../a"}})");
  expect_error([&] { read_safetensors(index); }, "not beside it");
}

TEST_F(WeightsFiles, MistakesAreNamed) {
  const std::pair<std::string, const char*> cases[] = {
      {"", "is empty"},
      {std::string(100, '\0'), "zeros"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"},
      {"\n<!DOCTYPE HTML>\n<title>404</title>", "web page"},
      {"<?xml version=\"1.0\"?>\n<Error><Code>AccessDenied</Code></Error>", "web page"},
      {"PK\3\4" + std::string(26, '\0') + "archive/data.pkl", "torch.save"},
      {"\x80\2\x8a\x0al\xfc\x9c", "torch.save"},
      {"PK\3\4" + std::string(26, '\0') + "photos/", "zip archive"},
      {"\x08\x08\x12\7pytorch\x1a\0032.1\x3a\x7f", "ONNX"},
      {"\x89HDF\r\n\x1a\n keras_version", "Keras"},
      {"\x1f\x8b\x08\0"s, "gzip"}};
  for (const auto& mistake : cases) {
    expect_error([&] { read_safetensors(put_file("w", mistake.first)); }, mistake.second);
  }
  // A solver state, and a header of 640 bytes, start like two of those.
  EXPECT_EQ(mistaken_content("\x08\x08\x12\7weights\x1a\2ab\x20\0"s), "");
  EXPECT_EQ(mistaken_content("\x80\2\0\0\0\0\0\0{"s), "");
}

#ifdef CORTADO_WITH_HDF5
TEST_F(WeightsFiles, Hdf5HoldsAnyBytesAndNoTimes) {
  std::string bytes(5 << 20, '\0');
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<char>(i * i >> 3);
  const auto save = [&](const char* path) {
    Hdf5File file(path, Hdf5File::Mode::create);
    file.add_group("/group");
    file.write("/a/b/values", {{2}, {1, 2}});
    file.write_bytes("/bytes", bytes);
    file.write_bytes("/none", "");
    file.save();
  };
  save("first");
  std::this_thread::sleep_for(std::chrono::milliseconds(1100));
  save("second");
  EXPECT_EQ(file_checksum("first"), file_checksum("second"));
  const Hdf5File file("first", Hdf5File::Mode::read);
  EXPECT_TRUE(file.read_bytes("/bytes") == bytes);
  EXPECT_EQ(file.read_bytes("/none"), "");
  expect_error([&] { file.read_bytes("/a/b/values"); }, "of another kind");
}
#endif

}  // namespace
}  // namespace cortado::data
