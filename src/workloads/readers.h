// One reader for each kind of file, and what they share. All throw Broken.
#pragma once

#include "workloads/lines.h"
#include "workloads/workload.h"

namespace narrowcast::workloads {

// Each test looks at one line. Its reader starts at that line, and goes on to the end.
bool is_logged_call(std::string_view line);
void read_log(Lines& lines, Workload& workload);
bool is_tunable_op_row(std::string_view line);
void read_tunable_op(Lines& lines, Workload& workload);
bool is_table_header(std::string_view line);
void read_table(Lines& lines, std::string_view file_name, Workload& workload);
// This one takes the whole text: Tensile's, or a profile with calls that span lines.
bool is_yaml_workload(std::string_view line);
void read_yaml(const std::string& text, Workload& workload);

// The keys and values of one call in a profile, or the options of a bench command.
using Fields = std::vector<std::pair<std::string_view, std::string_view>>;
bool names_profiled_function(std::string_view line);
void add_profiled_call(const Fields& fields, Workload& workload);

enum class Scaling : uint8_t { none, tensor, vector, block_32, block_128, tile_128, unknown };

// Our name for a type that any of the tools names; an unknown name stays as it is.
std::string type_named(std::string_view name, Scaling scaling = Scaling::none);
bool is_wide(std::string_view type);

// The same bytes, read row-major, are the product with its operands exchanged.
Problem from_column_major(Problem problem);
// Fills in what a file may leave out, and finds whether the problem can be run.
Problem completed(Problem problem);
void add(const Problem& complete, int64_t calls, Workload& workload);

}  // namespace narrowcast::workloads
