#include "cli/loss_plot.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "cli/output.h"

namespace narrowcast::cli {
namespace {

constexpr double kWidth = 900;
constexpr double kLeft = 70;
constexpr double kRight = 690;
constexpr double kTop = 60;
constexpr double kBottom = 440;
constexpr double kLegendStep = 44;
constexpr size_t kMostPoints = 600;

// Okabe and Ito's colours, which colour-blind readers can tell apart.
constexpr auto kColours = std::to_array<std::string_view>(
    {"#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"});
constexpr auto kDashes = std::to_array<std::string_view>({"none", "7 3", "2 3"});

// The smallest of 1, 2 or 5 times a power of ten that cuts `span` into at most eight parts.
double tick_step(double span) {
  const double power = std::pow(10, std::floor(std::log10(span / 8)));
  for (const double factor : {1, 2, 5}) {
    if (span <= 8 * factor * power) return factor * power;
  }
  return 10 * power;
}

class Axes {
 public:
  explicit Axes(const std::vector<LossCurve>& curves) {
    double lowest = HUGE_VAL;
    double highest = 0;
    for (const LossCurve& curve : curves) {
      if (curve.losses.empty()) continue;
      const auto [low, high] = std::ranges::minmax(curve.losses);
      lowest = std::min(lowest, low);
      // A run that blows up leaves the picture, and so does not flatten the others.
      highest = std::max(highest, std::min(high, 2 * curve.losses.front()));
      steps_ = std::max(steps_, static_cast<double>(curve.losses.size()));
    }
    lowest = std::min(lowest, highest);
    loss_tick_ = tick_step(std::max({highest - lowest, highest / 100, 0.01}));
    low_ = std::floor(lowest / loss_tick_) * loss_tick_;
    high_ = (std::floor(highest / loss_tick_) + 1) * loss_tick_;
  }

  double x(double step) const { return kLeft + (kRight - kLeft) * step / steps_; }
  double y(double loss) const {
    return kBottom - (kBottom - kTop) * std::min((loss - low_) / (high_ - low_), 100.0);
  }

  std::string grid() const {
    std::string svg;
    for (int i = 0; low_ + (i - 0.5) * loss_tick_ < high_; ++i) {
      const double loss = low_ + i * loss_tick_;
      svg += fmt::format(
          "<path d='M{0} {1:.1f}H{2}' stroke='{3}'/>"
          "<text x='{0}' y='{1:.1f}' dx='-8' dy='4' text-anchor='end'>{4:g}</text>\n",
          kLeft, y(loss), kRight, i == 0 ? "#888" : "#e6e6e6", loss);
    }
    const double step_tick = std::max(tick_step(steps_), 1.0);
    for (int i = 0; i * step_tick <= steps_; ++i) {
      svg += fmt::format(
          "<path d='M{0:.1f} {1}v5' stroke='#888'/>"
          "<text x='{0:.1f}' y='{1}' dy='20' text-anchor='middle'>{2:.0f}</text>\n",
          x(i * step_tick), kBottom, i * step_tick);
    }
    return svg + fmt::format(
                     "<text x='{}' y='{}' text-anchor='middle'>step</text>\n"
                     "<text transform='translate(22 {}) rotate(-90)' text-anchor='middle'>"
                     "training loss (nats per token)</text>\n",
                     (kLeft + kRight) / 2, kBottom + 44, (kTop + kBottom) / 2);
  }

 private:
  double steps_ = 1;
  double low_;
  double high_;
  double loss_tick_;
};

// Each point is the mean of the steps within `reach` of it. The window narrows at both ends, where
// a one-sided mean would shift the curve.
std::string path_of(const std::vector<double>& losses, size_t reach, const Axes& axes) {
  std::string path;
  const size_t points = std::min(losses.size(), kMostPoints);
  for (size_t point = 0; point < points; ++point) {
    const size_t i = point * (losses.size() - 1) / std::max<size_t>(points - 1, 1);
    const size_t half = std::min({reach, i / 2, losses.size() - 1 - i});
    const double sum = std::accumulate(&losses[i - half], &losses[i + half] + 1, 0.0);
    path +=
        fmt::format("{}{:.1f} {:.1f}", point == 0 ? 'M' : 'L', axes.x(static_cast<double>(i + 1)),
                    axes.y(sum / static_cast<double>(2 * half + 1)));
  }
  return points == 1 ? path + "h0" : path;  // a round cap then draws a dot
}

std::string curve_svg(const LossCurve& curve, size_t index, const Axes& axes) {
  return fmt::format(
      "<g fill='none' stroke='{colour}' stroke-linejoin='round' stroke-linecap='round'>\n"
      "<path clip-path='url(#plot)' opacity='0.25' d='{raw}'/>\n"
      "<path clip-path='url(#plot)' stroke-width='2' stroke-dasharray='{dashes}' d='{smooth}'/>\n"
      "<path stroke-width='3' stroke-dasharray='{dashes}' d='M{x} {y}h22'/>\n</g>\n"
      "<text x='{x}' y='{y}' dx='32' dy='5' font-size='14' fill='#111'>{name}</text>\n"
      "<text x='{x}' y='{y}' dx='32' dy='21'>{note}</text>\n",
      fmt::arg("colour", kColours.at(index % kColours.size())),
      fmt::arg("dashes", kDashes.at(index / kColours.size() % kDashes.size())),
      fmt::arg("raw", path_of(curve.losses, 0, axes)),
      fmt::arg("smooth", path_of(curve.losses, curve.losses.size() / 60, axes)),
      fmt::arg("x", kRight + 24),
      fmt::arg("y", kTop + 8 + kLegendStep * static_cast<double>(index)),
      fmt::arg("name", markup_text(curve.name)), fmt::arg("note", markup_text(curve.note)));
}

}  // namespace

std::string loss_plot(std::string_view title, const std::vector<LossCurve>& curves) {
  const Axes axes(curves);
  const double height =
      std::max(kBottom + 60, kTop + kLegendStep * static_cast<double>(curves.size()));
  std::string svg = fmt::format(
      "<svg xmlns='http://www.w3.org/2000/svg' width='{0}' height='{1}' viewBox='0 0 {0} {1}' "
      "font-family='Helvetica, Arial, sans-serif' font-size='12' fill='#555'>\n"
      "<title>{2}</title>\n<rect width='{0}' height='{1}' fill='#fff'/>\n"
      "<text x='{3}' y='34' font-size='16' fill='#111'>{2}</text>\n"
      "<clipPath id='plot'><rect y='{4}' width='{0}' height='{5}'/></clipPath>\n",
      kWidth, height, markup_text(title), kLeft, kTop, kBottom - kTop + 2);
  svg += axes.grid();
  for (size_t i = 0; i < curves.size(); ++i) svg += curve_svg(curves[i], i, axes);
  return svg + "</svg>\n";
}

}  // namespace narrowcast::cli
