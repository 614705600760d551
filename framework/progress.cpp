#include "framework/progress.hpp"

#include <utility>

#include "framework/log_output.hpp"

namespace cortado::framework {
namespace {

double seconds_of(std::chrono::duration<double> duration) { return duration.count(); }

}  // namespace

Progress::Progress(std::string label, int64_t done, int64_t total, int64_t images, int64_t epoch)
    : label_(std::move(label)),
      first_(done),
      total_(total),
      images_(images),
      epoch_(epoch),
      interactive_(log_is_interactive()),
      drawn_(done),
      last_(done) {}

Progress::~Progress() { set_status_line(""); }

std::string Progress::time_left(int64_t done) const {
  const auto left =
      static_cast<int64_t>(seconds_of(Clock::now() - began_) / (done - first_) * (total_ - done));
  return fmt::format("{}:{:02}:{:02} left", left / 3600, left / 60 % 60, left % 60);
}

void Progress::update(int64_t done, std::optional<float> loss) {
  constexpr double kSecondsPerFrame = 0.25;
  constexpr int64_t kWidth = 16;
  const auto epoch_of = [&](int64_t steps) { return (steps + epoch_ - 1) / epoch_; };
  if (std::exchange(last_, done) < done && epoch_ > 0 && done % epoch_ == 0)
    log_info(fmt::format("Epoch {} of {} is done, {}", epoch_of(done), epoch_of(total_),
                         time_left(done)));
  if (!interactive_ || done <= drawn_) return;
  const Clock::time_point now = Clock::now();
  const double seconds = seconds_of(now - drawn_at_);
  if (seconds < kSecondsPerFrame) return;
  const std::string label =
      epoch_ > 0 ? fmt::format("Epoch {}/{}", epoch_of(done), epoch_of(total_)) : label_;
  set_status_line(fmt::format("{} [{:<{}}] {:2}%  {:.0f} images/s{}  {}", label,
                              std::string(kWidth * done / total_, '#'), kWidth, 100 * done / total_,
                              (done - drawn_) * images_ / seconds,
                              loss ? fmt::format("  loss {:.4g}", *loss) : "", time_left(done)));
  drawn_at_ = now;
  drawn_ = done;
}

void Progress::watch_data(double waited) {
  constexpr double kWindowSeconds = 2, kTolerableShare = 0.3;
  const Clock::time_point now = Clock::now();
  if (warned_ || (watched_at_ && seconds_of(now - *watched_at_) < kWindowSeconds)) return;
  // The first batch is always waited for, so the first call only starts the clock.
  const double share = watched_at_ ? (waited - waited_) / seconds_of(now - *watched_at_) : 0;
  watched_at_ = now;
  waited_ = waited;
  warned_ = share > kTolerableShare;
  if (!warned_) return;
  log_warning(
      fmt::format("Waiting for data {:.0f}% of the time. More cores, a faster disk or smaller "
                  "images would help",
                  100 * share));
}

}  // namespace cortado::framework
