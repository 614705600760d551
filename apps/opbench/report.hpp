// Prints rows and sums them up.
#pragma once

#include "opbench/measure.hpp"

namespace cortado::opbench {

void print_heading(const std::string& set);
void print_row(const Json& row);

// Totals weighted by each layer's count, geometric means and the worst layers, of these rows.
Json summarize(const std::string& set, const std::vector<Json>& rows);
void print_summary(const Json& summary);

// What every engine says of the problem.
void print_choices(const Entry& entry, const Device& device, const PlanOptions& options);

}  // namespace cortado::opbench
