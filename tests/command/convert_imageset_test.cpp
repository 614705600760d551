// What a conversion keeps of its list.
#include "command/command.hpp"
#include "data/formats/dataset.hpp"

namespace cortado::test {
namespace {

using ConvertImageset = CommandTest;

TEST_F(ConvertImageset, KeepsTheNamesOfClassesAndAnyFormatsPixels) {
  put_file("a.pgm", "P2 1 1 255 65\n");
  put_file("b.pgm", "P2 1 1 255 66\n");
  put_file("list.csv", ";file;label\r\n0;a.pgm;dog\r\n1;b.pgm;cat\r\n");
  expect_holds(succeed("convert_imageset -encoded ./ list.csv db"), "2 classes: cat, dog");
  const auto set = data::open_datums("db");
  EXPECT_EQ(set->classes().names, (std::vector<std::string>{"cat", "dog"}));
  EXPECT_EQ(set->read(0).label, 1);
  EXPECT_EQ(set->read(1).pixels, "BBB");
}

}  // namespace
}  // namespace cortado::test
