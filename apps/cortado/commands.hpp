// The subcommands of `cortado`, and their parsed arguments. Each throws Error on failure.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "framework/config/settings.hpp"
#include "framework/convert/databases.hpp"
#include "framework/fit.hpp"
#include "framework/study/settings.hpp"

namespace cortado::app {

using RunFlags = framework::RunSettings;

// The flags of train, test, time and device_query.
struct NetFlags {
  RunFlags run;
  std::string solver;
  std::string model;
  std::string weights;
  std::string snapshot;
  bool resume = false;
  bool whole_set = false;
  bool per_class = false;
  bool mirror = false;
  std::string confusion;
  std::string json;
  std::string phase;
  std::string log_dir;
  std::string data;
  std::string part;
  int iterations = 0;  // 0: the command's default
  bool steps = false;
  std::string sigint_effect = "stop";
  std::string sighup_effect = "snapshot";
  std::string metrics;
  std::string tensorboard;
  int rank_timeout = 300;  // seconds
  int cpu_ranks = 1;
  bool reduce_bf16 = false;
  std::string trace;
  std::vector<std::string> warnings;  // of flags that were given but are ignored
};

void train(const NetFlags& flags);
void test(const NetFlags& flags);
void time_net(const NetFlags& flags);
void device_query(const NetFlags& flags);

void fit_and_report(const framework::FitSettings& settings);

struct PredictFlags {
  RunFlags run;
  std::string model;
  std::string weights;
  std::vector<std::string> paths;
  int top = 5;
  double threshold = 0.5;
  bool mirror = false;
  std::string format = "text";
  std::string embed;  // a blob
  std::string out;
};

void predict(const PredictFlags& flags);
void list_models();

struct PreviewFlags : framework::PreviewSettings {
  std::string out = "preview.png";
};

void preview(const PreviewFlags& flags);

struct ExportFlags {
  RunFlags run;
  std::string model;
  std::string weights;
  std::string out = "model.onnx";
};

void export_model(const ExportFlags& flags);

struct ToolFlags {
  std::vector<std::string> arguments;
  std::string backend = "lmdb";
  framework::ImageSetOptions images;
  RunFlags run;
};

void convert_imageset(const ToolFlags& flags);
void compute_image_mean(const ToolFlags& flags);
void convert_mnist_data(const ToolFlags& flags);
void convert_cifar_data(const ToolFlags& flags);
void extract_features(const ToolFlags& flags);
void convert_weights(const ToolFlags& flags);
void upgrade_net_proto_text(const ToolFlags& flags);

}  // namespace cortado::app
