// Headers that fuzzing found. tests/framework has the format's other tests.
#include "data/formats/safetensors.hpp"
#include "support/scratch.hpp"

namespace cortado::data {
namespace {

TEST(SafetensorsHeader, SizesAndOffsetsMustBeWholeNumbers) {
  const test::ScratchFolder folder;
  const auto read = [](const std::string& shape, const std::string& end) {
    const std::string header =
        R"({"w":{"dtype":"F32","shape":[)" + shape + R"(],"data_offsets":[0,)" + end + "]}}";
    const std::string length = static_cast<char>(header.size()) + std::string(7, '\0');
    return read_safetensors(test::put_file("file", length + header + "four"));
  };
  EXPECT_EQ(read("1", "4").tensors.at("w").sizes, Dims{1});
  for (const char* number : {"1e30", "1.5", "-1"}) {
    test::expect_error([&] { read(number, "4"); }, "shape must be whole numbers");
    test::expect_error([&] { read("1", number); }, "data_offsets must be whole numbers");
  }
}

}  // namespace
}  // namespace cortado::data
