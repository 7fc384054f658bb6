#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace narrowcast::cli {

struct LossCurve {
  std::string name;
  std::string note;            // shown under the name
  std::vector<double> losses;  // finite, from step 1
};

// A whole SVG document.
std::string loss_plot(std::string_view title, const std::vector<LossCurve>& curves);

}  // namespace narrowcast::cli
