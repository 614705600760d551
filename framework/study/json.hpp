// The JSON files of studies and of training runs, read and written. Each names its format and
// version.
#pragma once

#include "framework/infer/results.hpp"
#include "framework/solver.hpp"
#include "framework/study/records.hpp"
#include "framework/study/settings.hpp"

namespace cortado::framework {

std::string step_json(const StepRecord& step);
// In the Trace Event format, which Perfetto opens.
std::string trace_json(const StepRecord& step);
std::string timeline_json(const std::vector<StepSpan>& spans);
std::string ablation_json(const std::string& name, const Config& config,
                          const std::vector<Stage>& stages);
std::string results_json(const Results& results);
std::string bench_json(const BenchRun& run);
struct ResultPictures {
  std::vector<std::vector<std::string>> of_mistakes;        // as URIs
  std::vector<std::pair<std::string, std::string>> legend;  // the masks' classes and colours
};
// What the report's script draws. `step` and `results` may be null.
std::string report_json(const StepRecord* step, const std::map<std::string, Curves>& runs,
                        const Results* results, const ResultPictures& pictures);

BenchRun read_bench(const std::string& path);

struct SuiteEntry {
  std::string name;
  StudySettings settings;
};
// Each entry's settings are `given`, with the entry's settings wherever those say nothing.
std::vector<SuiteEntry> read_suite(const std::string& path, const StudySettings& given);

std::string metrics_line(int64_t iteration, double time, const Solver::Metrics& metrics);
// One line of a metrics file: its iteration, and its values that are numbers. Throws if it is none.
std::pair<int64_t, std::map<std::string, double>> parse_metrics(const std::string& line);

}  // namespace cortado::framework
