#include "apps/cortado/flags.hpp"

#include <set>

#include "apps/cortado/engines.hpp"
#include "framework/bench/gate.hpp"
#include "framework/log_output.hpp"

namespace cortado::app {
namespace {

CLI::Validator at_least(int least) { return CLI::Range(least, INT32_MAX).description(""); }

void add_config_flags(CLI::App& command, RunFlags& flags) {
  command.add_option("--set", flags.assignments, "Overrides a config variable or a solver field")
      ->type_name("NAME=VALUE")
      ->allow_extra_args(false)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
}

void add_batch_flag(CLI::App& command, RunFlags& flags) {
  command.add_option("--batch", flags.batch, "Overrides the batch size")->check(at_least(1));
}

void add_state_flags(CLI::App& command, RunFlags& flags) {
  command.add_option("--stage", flags.stages, "The net's stages, separated by commas");
  command.add_option("--level", flags.level, "The net's level");
}

void add_device_flags(CLI::App& command, RunFlags& flags) {
  CLI::Option* gpu = command.add_option(
      "--gpu", flags.gpu, "The GPU to run on, such as 0; train also takes 0,1,2,3 or all");
  command.add_flag("--cpu", flags.cpu, "Runs on the CPU even if there is a GPU")->excludes(gpu);
}

void add_run_flags(CLI::App& command, RunFlags& flags) {
  add_device_flags(command, flags);
  command.add_option("--precision", flags.precision,
                     "fp32, tf32, bf16, fp16, or auto: the fastest that the device has");
  add_config_flags(command, flags);
  add_batch_flag(command, flags);
  add_state_flags(command, flags);

  CLI::Option_group& tuning = *command.add_option_group("Tuning");
  const CLI::Validator size = CLI::AsSizeValue(/*kb_is_1000=*/false).description("");
  tuning.add_option("--memory_limit", flags.memory_limit, "Device memory in all, such as 4G")
      ->transform(size)
      ->type_name("SIZE");
  tuning
      .add_option("--workspace_limit", flags.workspace_limit,
                  "Scratch memory for any one operation")
      ->transform(size)
      ->type_name("SIZE");
  const auto take_engines = [&](const std::string& list) {
    require_engines(list);
    flags.engine = list;
  };
  tuning.add_option_function<std::string>(
      "--engine", take_engines,
      "Prefers ENGINE wherever it can run, or LAYER=ENGINE in one layer; a list");
  tuning.add_flag("--tune", flags.tune, "Times the engines instead of trusting the cost model");
  tuning.add_flag("--deterministic", flags.deterministic, "The same bits on every run");
  tuning.add_flag("--no_fusion", flags.no_fusion, "Runs each operation on its own");
  tuning.add_flag("--no_reuse", flags.no_reuse, "Gives each tensor memory of its own");
  tuning.add_flag("--no_overlap", flags.no_overlap, "Uses one stream");
  tuning.add_flag("--no_recompute", flags.no_recompute, "Saves memory only where it would not fit");
}

CLI::Option* add_part_flag(CLI::App& command, std::string& part) {
  return command
      .add_option(
          "--part", part,
          "The rows to score of a list that names parts, or the share that training held out")
      ->transform(
          CLI::IsMember({"TRAIN", "VALIDATION", "TEST", "ALL", "HELD_OUT"}, CLI::ignore_case));
}

// Caffe takes each of these with any command, so its scripts may pass one where it does nothing.
const std::set<std::string> kCaffeFlags = {"solver",        "model",        "weights", "snapshot",
                                           "phase",         "iterations",   "stage",   "level",
                                           "sigint_effect", "sighup_effect"};

// Takes a flag from a command that has no use for it. One of Caffe's stays, hidden from the help.
void withdraw(CLI::App& command, CLI::Option* option) {
  if (kCaffeFlags.contains(option->get_lnames()[0])) {
    option->group("");
  } else {
    command.remove_option(option);
  }
}

// `used` names the flags that the command reads, beyond those for every net.
void add_net_command(CLI::App& app, const char* name, const char* summary, NetFlags& flags,
                     void (*run)(const NetFlags&), const std::set<std::string>& used) {
  CLI::App& command = *app.add_subcommand(name, summary);
  const CLI::IsMember effects({"stop", "snapshot", "none"});
  for (CLI::Option* option :
       {command.add_option("--solver", flags.solver,
                           "The solver's prototxt, a shipped one's name, or a fit's folder"),
        command.add_option("--model", flags.model,
                           "A prototxt, an ONNX file or a model's name; by default, the net that "
                           "the weights carry"),
        command.add_option(
            "--data", flags.data,
            "Class folders, a list or a database to score, in place of the net's own"),
        add_part_flag(command, flags.part),
        command.add_option("--weights", flags.weights, "Weights to load, separated by commas"),
        command.add_option("--snapshot", flags.snapshot, "A .solverstate to resume from"),
        command.add_flag("--resume", flags.resume,
                         "Continues from the newest whole snapshot, if there is one"),
        command.add_flag("--whole_set", flags.whole_set,
                         "Scores each sample once, whatever -iterations says"),
        command.add_flag("--per_class", flags.per_class,
                         "Prints each class's results, however many there are"),
        command.add_flag("--mirror", flags.mirror,
                         "Averages the scores of each image and its mirror image"),
        command.add_option("--json", flags.json,
                           "Writes the results and the worst mistakes as JSON; - is stdout"),
        command.add_option("--confusion", flags.confusion,
                           "Writes the whole set's confusion matrix as CSV; - is stdout"),
        command.add_option("--phase", flags.phase, "The phase to time; TRAIN by default")
            ->check(CLI::IsMember({"TRAIN", "TEST"})),
        command
            .add_option("--iterations", flags.iterations,
                        "Batches to run; test scores each sample once by default, and time runs 50")
            ->check(at_least(1)),
        command.add_flag("--steps", flags.steps, "Also lists every launch"),
        command.add_option("--metrics", flags.metrics,
                           "A file to append metrics to, as JSON Lines"),
        command.add_option("--tensorboard", flags.tensorboard, "A folder for TensorBoard's events"),
        command
            .add_option("--rank_timeout", flags.rank_timeout,
                        "Seconds that a rank waits for the others; 300 by default")
            ->check(at_least(1)),
        command.add_option("--cpu_ranks", flags.cpu_ranks, "Trains in this many CPU processes")
            ->check(CLI::Range(1, 1024).description("")),
        command.add_flag("--reduce_bf16", flags.reduce_bf16,
                         "Ranks send their gradients in 16 bits"),
        command.add_option("--trace", flags.trace,
                           "Writes the last step's all-reduces as a trace that Perfetto opens"),
        command.add_option("--sigint_effect", flags.sigint_effect, "stop by default")
            ->check(effects),
        command.add_option("--sighup_effect", flags.sighup_effect, "snapshot by default")
            ->check(effects)}) {
    if (!used.contains(option->get_lnames()[0])) withdraw(command, option);
  }
  command.add_option("--log_dir", flags.log_dir, "Also writes the log to a file in this folder")
      ->envname("GLOG_log_dir");
  if (run == device_query) {
    add_device_flags(command, flags.run);
    for (const char* flag : {"--stage", "--level"}) withdraw(command, command.add_option(flag));
  } else {
    add_run_flags(command, flags.run);
  }
  if (run == train) command.get_option("--cpu_ranks")->needs("--cpu");
  if (run == test) command.get_option("--part")->needs("--data");
  command.callback([&command, &flags, name, run] {
    for (const CLI::Option* option : command.get_options()) {
      if (option->count() == 0 || !is_hidden(*option)) continue;
      flags.warnings.push_back(
          fmt::format("{0} ignores -{1}; leave it out, or see cortado {0} --help", name,
                      option->get_lnames()[0]));
    }
    // Training does both itself, once it knows its rank.
    if (run != train) {
      if (!flags.log_dir.empty()) framework::copy_log_to(flags.log_dir);
      for (const std::string& warning : flags.warnings) framework::log_warning(warning);
    }
    run(flags);
  });
}

void add_fit(CLI::App& app, framework::FitSettings& flags) {
  CLI::App& command =
      *app.add_subcommand("fit", "Trains a model on your images, choosing all that no flag says");
  command.add_option(
      "data", flags.data,
      "Class folders, a CSV of labels, or images/ beside masks/; or train/ and val/ of those");
  command.add_option("--model", flags.model, "A model's name, a prototxt or an ONNX file");
  command.add_option("--weights", flags.weights, "Weights to start from, or none");
  command.add_option("--out", flags.out, "The folder for the configs, the weights and the report");
  command.add_option("--task", flags.task, "classes, tags, numbers or masks");
  command.add_option("--column", flags.columns, "A CSV's column of labels; may be repeated")
      ->allow_extra_args(false)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  command.add_option("--validation_share", flags.validation_share, "Of the images, to hold out");
  command.add_option("--size", flags.size, "The side of the images that the net sees");
  command.add_option("--augment", flags.augment, "none, light or strong");
  command.add_option("--mirror", flags.mirror, "Whether training flips images: true or false");
  command.add_flag("--balance", flags.balance, "Draws every class equally often");
  command.add_option("--optimizer", flags.optimizer, "AdamW, SGD, LAMB or Muon");
  command.add_option("--rate", flags.rate, "The highest learning rate of the pretrained layers");
  command.add_option("--schedule", flags.schedule, "cosine, linear or constant");
  command.add_option("--epochs", flags.epochs, "Passes over the training images");
  command.add_option("--test_epochs", flags.test_epochs, "Epochs from one test to the next");
  command.add_option("--patience", flags.patience,
                     "Epochs with no gain before it stops; 0 for no end");
  command.add_option("--best_by", flags.best_by,
                     "The result that tells the best weights, such as accuracy");
  command.add_option("--best_margin", flags.best_margin,
                     "The share by which later weights may fall short and still be the best");
  command.add_option("--seed", flags.seed, "1 by default");
  add_run_flags(command, flags.run);
  command.get_option("--set")->description("Overrides a variable of the model, or skip_damaged");
  for (const char* flag : {"--stage", "--level"}) command.remove_option(command.get_option(flag));
  command.callback([&flags] { fit_and_report(flags); });
}

void add_predict(CLI::App& app, PredictFlags& flags) {
  CLI::App& command = *app.add_subcommand(
      "predict", "Gives the classes, tags, numbers or masks of images, or embeds them");
  command.add_option("paths", flags.paths, "Images, or folders or lists of them")
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  command.add_option(
      "--model", flags.model,
      "A prototxt, an ONNX file or a model's name; by default, the net that the weights carry");
  command.add_option("--weights", flags.weights, "Weights to load, separated by commas");
  command.add_option("--top", flags.top, "Classes for each image; 5 by default")
      ->check(at_least(1));
  command
      .add_option("--threshold", flags.threshold,
                  "The least probability of a tag that is given; 0.5 by default")
      ->check(CLI::Range(0.0, 1.0).description(""));
  command.add_flag("--mirror", flags.mirror,
                   "Averages the scores of each image and its mirror image");
  command.add_option("--format", flags.format, "text by default")
      ->check(CLI::IsMember({"text", "csv", "json"}));
  CLI::Option* embed = command
                           .add_option("--embed", flags.embed,
                                       "Writes this blob for each image, in place of the classes")
                           ->type_name("BLOB")
                           ->excludes("--top", "--format", "--threshold", "--mirror");
  command.add_option("--out", flags.out,
                     "The folder for masks, predicted_masks by default; or the .npy file for "
                     "-embed, with the images' names in NAME.files.txt");
  embed->needs("--out");
  add_run_flags(command, flags.run);
  command.callback([&flags] { predict(flags); });
}

void add_preview(CLI::App& app, PreviewFlags& flags) {
  CLI::App& command =
      *app.add_subcommand("preview", "Draws a batch of images as the net sees it, with its labels");
  CLI::Option* model = command.add_option("--model", flags.model, "A prototxt, or a model's name");
  CLI::Option* data =
      command.add_option("data", flags.data, "A folder or list of images, or the folder of a fit");
  command.add_option("--solver", flags.solver, "A solver, whose net and seed are taken")
      ->excludes(model, data);
  command.add_option("--phase", flags.phase, "TRAIN by default")
      ->check(CLI::IsMember({"TRAIN", "TEST"}));
  command.add_option("--out", flags.out, "A PNG or JPEG file; preview.png by default");
  add_device_flags(command, flags.run);
  add_config_flags(command, flags.run);
  add_batch_flag(command, flags.run);
  add_state_flags(command, flags.run);
  command.callback([&flags] { preview(flags); });
}

void add_export(CLI::App& app, ExportFlags& flags) {
  CLI::App& command = *app.add_subcommand("export", "Writes a trained net as an ONNX model");
  command.add_option("--model", flags.model,
                     "The net's prototxt or .onnx; by default, the net that the weights carry");
  command.add_option("--weights", flags.weights, "Weights to load, separated by commas");
  command.add_option("--out", flags.out, "model.onnx by default");
  add_config_flags(command, flags.run);
  add_state_flags(command, flags.run);
  command.callback([&flags] { export_model(flags); });
}

CLI::App& add_tool(CLI::App& app, const char* name, const char* summary, ToolFlags& flags,
                   void (*run)(const ToolFlags&), const char* usage, int least, int most) {
  CLI::App& command = *app.add_subcommand(name, summary)->group("Tools");
  command.add_option("arguments", flags.arguments, usage)
      ->type_name("")
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  command.callback([=, &flags] {
    if (std::ssize(flags.arguments) < least || std::ssize(flags.arguments) > most) {
      throw CLI::ValidationError(std::string(name) + " takes " + usage);
    }
    run(flags);
  });
  return command;
}

void add_tools(CLI::App& app, ToolFlags& flags) {
  CLI::App& images = add_tool(app, "convert_imageset", "Makes a database from a list of images",
                              flags, convert_imageset, "ROOT/ LIST DATABASE", 3, 3);
  images.add_flag("--gray,!--nogray", flags.images.gray, "Stores one channel");
  images.add_flag("--shuffle,!--noshuffle", flags.images.shuffle,
                  "Stores the images in random order");
  images.add_option("--resize_height", flags.images.resize_height)->check(CLI::NonNegativeNumber);
  images.add_option("--resize_width", flags.images.resize_width)->check(CLI::NonNegativeNumber);
  images.add_flag("--check_size,!--nocheck_size", flags.images.check_size,
                  "Demands images of one size");
  images.add_flag("--encoded,!--noencoded", flags.images.encoded,
                  "Stores image files instead of pixels");
  images.add_option("--encode_type", flags.images.encode_type,
                    "png, jpg or bmp; implies --encoded");
  for (CLI::App* command :
       {&images,
        &add_tool(app, "compute_image_mean", "Averages the images of a database", flags,
                  compute_image_mean, "DATABASE [MEAN.binaryproto]", 1, 2),
        &add_tool(app, "convert_mnist_data", "Makes a database from IDX files", flags,
                  convert_mnist_data, "IMAGES LABELS DATABASE", 3, 3)}) {
    command->add_option("--backend", flags.backend, "lmdb (the default) or leveldb");
  }
  add_tool(app, "convert_cifar_data", "Makes databases from CIFAR-10's binary files", flags,
           convert_cifar_data, "INPUT_FOLDER OUTPUT_FOLDER lmdb|leveldb", 3, 3);
  add_run_flags(
      add_tool(app, "extract_features", "Saves blobs of a net in databases", flags,
               extract_features,
               "WEIGHTS NET BLOB[,...] DATABASE[,...] BATCHES lmdb|leveldb [CPU | GPU [ID]]", 6, 8),
      flags.run);
  add_config_flags(add_tool(app, "convert_weights", "Rewrites weights, to or from PyTorch's names",
                            flags, convert_weights, "[NET] IN OUT.safetensors|caffemodel|h5", 2, 3),
                   flags.run);
  add_config_flags(
      add_tool(app, "upgrade_net_proto_text", "Rewrites a net as plain, current Caffe layers",
               flags, upgrade_net_proto_text, "IN OUT", 2, 2),
      flags.run);
}

void add_study_commands(CLI::App& app, StudyFlags& flags, int& status) {
  const auto add = [&](const char* name, const char* summary, int (*run)(const StudyFlags&)) {
    CLI::App* command = app.add_subcommand(name, summary)->group("Study and speed");
    command->add_option("--model", flags.model, "The net's prototxt, or a model's name");
    command->add_option("--phase", flags.phase, "TRAIN by default")
        ->check(CLI::IsMember({"TRAIN", "TEST"}));
    add_run_flags(*command, flags.run);
    command->callback([&flags, &status, run] { status = run(flags); });
    return command;
  };
  CLI::App* explaining = add("explain", "Prints a step as it will run", explain);
  CLI::App* profiling = add("profile", "Measures where a step's time goes", profile);
  CLI::App* checking =
      add("check", "Finds the layer where two back ends or precisions part", check);
  CLI::App* reporting = add("report", "Writes an HTML page for training runs or a net", report);
  CLI::App* ablating = add("ablate", "Times a net with each technique added in turn", ablate);
  CLI::App* benching =
      add("bench", "Benchmarks nets, and holds them to a baseline or another build", bench);

  // Unlike CLI11's own ranges, this one refuses NaN.
  const auto up_to = [](int most) {
    return [most](const std::string& text) {
      const double number = std::atof(text.c_str());
      return number >= 0 && number <= most ? ""
                                           : text + " is not from 0 to " + std::to_string(most);
    };
  };
  for (CLI::App* command : {explaining, profiling, ablating, benching})
    command->add_option("--json", flags.json, "Also writes this file; - is stdout");
  for (CLI::App* command : {profiling, reporting, ablating, benching}) {
    command
        ->add_option("--seconds", flags.seconds,
                     "Roughly how long to time a step for; 1 by default")
        ->check(up_to(3600));
  }
  for (CLI::App* command : {explaining, reporting}) {
    command
        ->add_option("--target", flags.run.target,
                     "Plans for t4, a100, l4, rtx4090, h100, h200, b200 or rtx5090, which need not "
                     "be present")
        ->excludes("--gpu", "--cpu");
  }
  const auto add_tolerance = [&](CLI::App* command, const char* summary) {
    command
        ->add_option_function<double>(
            "--tolerance", [&](double share) { flags.tolerance = share; }, summary)
        ->check(up_to(100));
  };
  explaining->add_option("--layer", flags.layer, "Prints only this layer");
  explaining->add_flag("--summary", flags.summary, "Prints only the summary")->excludes("--layer");
  profiling->add_option("--trace", flags.trace, "Writes a trace that Perfetto opens");
  checking->add_option("--weights", flags.weights, "Weights to load, separated by commas");
  checking->add_option("--against", flags.against,
                       "The other side's device, precision or engine; cpu,fp32 by default");
  add_tolerance(checking, "One limit for every layer's relative distance");
  reporting
      ->add_option("--log", flags.logs,
                   "A training log, ours or Caffe's, or a metrics file; may be repeated")
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  reporting->add_option("--weights", flags.weights,
                        "Trained weights, whose results and worst mistakes to show");
  reporting->add_option("--data", flags.data, "What to score them on, in place of the net's own")
      ->needs("--weights");
  add_part_flag(*reporting, flags.part)->needs("--data");
  reporting->add_option("--out", flags.out, "report.html by default");
  CLI::Option* suite = benching->add_option("--suite", flags.suite, "A file that lists benchmarks");
  benching->add_option("--only", flags.only, "Runs those whose names hold this")->needs(suite);
  benching->add_option("--rate", flags.rate, "The seeded steps' learning rate; 0.001 by default")
      ->check(up_to(100));
  benching->add_flag("--feed", flags.feed, "Each step loads a new batch of the net's own data");
  benching->add_option("--baseline", flags.baseline, "An earlier run's -json, to compare with");
  benching
      ->add_option("--against", flags.against,
                   "Another build of cortado, to run in turns with this one")
      ->excludes("--baseline");
  benching->add_option("--rounds", flags.rounds, "The most turns that each takes; 60 by default")
      ->check(at_least(framework::kFewestRounds))
      ->needs("--against");
  add_tolerance(benching, "The slowdown that is allowed; 0.05 by default");
  benching->add_option("--markdown", flags.markdown, "Writes the results as Markdown");
  benching->add_option("--junit", flags.junit, "Writes the verdicts as JUnit XML");
}

}  // namespace

void add_commands(CLI::App& app, AllFlags& flags, int& status) {
  add_fit(app, flags.fit);
  add_net_command(
      app, "train", "Trains or fine-tunes a net", flags.net, train,
      {"solver", "weights", "snapshot", "resume", "metrics", "tensorboard", "rank_timeout",
       "cpu_ranks", "reduce_bf16", "trace", "sigint_effect", "sighup_effect"});
  add_net_command(app, "test", "Scores a net", flags.net, test,
                  {"model", "weights", "data", "part", "iterations", "whole_set", "per_class",
                   "confusion", "mirror", "json"});
  add_predict(app, flags.predict);
  add_preview(app, flags.preview);
  add_export(app, flags.onnx);
  app.add_subcommand("models", "Lists the models that go by name")->callback(list_models);
  add_net_command(app, "time", "Times a net's layers and its whole step", flags.net, time_net,
                  {"model", "weights", "phase", "iterations", "steps"});
  add_net_command(app, "device_query", "Describes a GPU, or the CPU", flags.net, device_query, {});
  add_study_commands(app, flags.study, status);
  add_tools(app, flags.tools);
}

}  // namespace cortado::app
