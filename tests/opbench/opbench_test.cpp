// cortado-opbench, driven through its command line.
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

namespace {

const std::string kSmall = "conv_fprop x=f32[2x3x8x8] w=f32[4x3x3x3] y=f32[2x4x6x6]";

class Opbench : public testing::Test {
 protected:
  void SetUp() override { std::filesystem::create_directories(folder_); }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  // Returns the exit status.
  int run(const std::string& arguments) {
    const std::string command =
        "cd '" + folder_.string() + "' && '" CORTADO_OPBENCH "' " + arguments + " 2>&1";
    FILE* pipe = popen(command.c_str(), "r");
    output_.clear();
    for (int c = std::fgetc(pipe); c != EOF; c = std::fgetc(pipe)) output_ += static_cast<char>(c);
    const int status = pclose(pipe);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
  }

  int count(const std::string& words) const {
    int found = 0;
    for (size_t at = output_.find(words); at != std::string::npos;
         at = output_.find(words, at + 1)) {
      ++found;
    }
    return found;
  }

  nlohmann::json results() const {
    return nlohmann::json::parse(std::ifstream(folder_ / "out.json"));
  }

  std::filesystem::path folder_ =
      std::filesystem::temp_directory_path() / ("opbench_test_" + std::to_string(getpid()));
  std::string output_;
};

TEST_F(Opbench, ReadsATraceAndGoesOnPastABadLine) {
  std::ofstream(folder_ / "trace") << "# a comment\n"
                                   << kSmall << " # cpu:avx2\r\n"
                                   << "conv_fprop x=f32[1]\n"
                                   << "matmul a=f32[5x7] b=f32[7x3] c=f32[5x3]\n"
                                   << kSmall;
  EXPECT_EQ(run("-cpu -file - --json out.json < trace"), 1) << output_;
  const nlohmann::json rows = results()["problems"];
  ASSERT_EQ(rows.size(), 3U);
  EXPECT_EQ(rows[0]["check"], "ok");
  EXPECT_EQ(rows[0]["count"], 2);
  EXPECT_GT(rows[0]["us"], 0);
  EXPECT_EQ(rows[1]["name"], "line 3");
  EXPECT_TRUE(rows[1].contains("error"));
  EXPECT_EQ(rows[2]["check"], "ok");
  const nlohmann::json total = results()["all"];
  EXPECT_EQ(total["failed"], 1);
  EXPECT_NEAR(total["us"], 2 * rows[0]["us"].get<double>() + rows[2]["us"].get<double>(), 1e-6);
}

TEST_F(Opbench, TimesEveryCandidateOfASet) {
  EXPECT_EQ(run("-cpu -set lenet -batch 2 -only conv2 -candidates -within 100 -json out.json"), 0)
      << output_;
  const nlohmann::json rows = results()["problems"];
  ASSERT_EQ(rows.size(), 3U);
  for (const nlohmann::json& row : rows) {
    EXPECT_EQ(row["flops"], 2 * 2 * 64 * 50 * 500);
    EXPECT_EQ(row["candidates"][0]["engine"], row["engine"]);
    for (const nlohmann::json& candidate : row["candidates"]) EXPECT_EQ(candidate["check"], "ok");
  }
  EXPECT_LE(results()["sets"][0]["best_over_chosen"]["geometric_mean"], 1.0);
}

TEST_F(Opbench, ListsEverySetWithoutRunningIt) {
  EXPECT_EQ(run("-list -cpu -set all"), 0) << output_;
  // ResNet-50 has 23 shapes of layer, and the stem has no data gradient.
  EXPECT_EQ(run("-list -card h100 -set resnet50"), 0) << output_;
  EXPECT_EQ(count(", floor "), 23 * 3 - 1);
}

TEST_F(Opbench, TheRandomSetFollowsItsSeed) {
  const auto listing = [&](const std::string& flags) {
    EXPECT_EQ(run("-list -cpu -set random " + flags), 0) << output_;
    return output_;
  };
  const std::string first = listing("-seed 7 -layers 200");
  EXPECT_EQ(count("\nconv_fprop "), 200);
  EXPECT_EQ(count("\nconv_wgrad "), 200);
  for (const char* kind : {"# 1x1_", "# 3x3s2_", "# 5x5_", "# 7x7", "# 3x3g_", "_b1,", "_b256,"})
    EXPECT_GT(count(kind), 0) << kind;
  EXPECT_TRUE(first.starts_with(listing("-seed 7 -layers 20")));
  EXPECT_FALSE(first.starts_with(listing("-seed 8 -layers 20")));
}

TEST_F(Opbench, ExplainsWrongArguments) {
  const std::pair<std::string, std::string> cases[] = {
      {"", "nothing to measure"},
      {"-set resnet51", "no set is called 'resnet51'"},
      {"-set lenet -type int8", "int8"},
      {"-set lenet -only nothing", "-only"},
      {"-file missing", "cannot read missing"},
      {"-list -card b300 -set lenet", "b300"},
      {"-type fp16 '" + kSmall + "'", "apply to -set"},
      {"-cpu -json no/folder '" + kSmall + "'", "cannot write no/folder"},
  };
  for (const auto& [arguments, words] : cases) {
    EXPECT_EQ(run(arguments), 2) << arguments;
    EXPECT_GT(count(words), 0) << output_;
  }
}

}  // namespace
