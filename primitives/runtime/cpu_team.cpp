#include "runtime/cpu_team.hpp"

#include <omp.h>
#include <pthread.h>
#include <sched.h>
#include <strings.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace cortado {
namespace {

using namespace std::chrono_literals;

constexpr size_t kLineBytes = 64;

// Long enough to bridge the gaps between a training step's loops, and far shorter than the turn
// that the scheduler gives a thread. With LeNet and ResNet-20 on two cores of an AMD EPYC, a longer
// spin gains nothing.
std::chrono::microseconds spin_time() {
  const char* policy = std::getenv("OMP_WAIT_POLICY");
  return policy != nullptr && strcasecmp(policy, "passive") == 0 ? 0us : 200us;
}

// Returns the new value.
unsigned wait_for_change(const std::atomic<unsigned>& value, unsigned old) {
  static const std::chrono::microseconds kSpinTime = spin_time();
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (value == old && std::chrono::steady_clock::now() < deadline) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
  value.wait(old);
  return value;
}

// Under OMP_PROC_BIND or OMP_PLACES, a new thread starts out bound to the first thread's core.
void move_to_place(int thread) {
  if (omp_get_num_places() == 0) return;
  const int place = thread % omp_get_num_places();
  std::vector<int> cores(omp_get_place_num_procs(place));
  omp_get_place_proc_ids(place, cores.data());
  cpu_set_t set{};
  for (const int core : cores) CPU_SET(core, &set);
  sched_setaffinity(0, sizeof set, &set);
}

thread_local bool within_part = false;

// What a calling thread, which is number 0, shares with its helpers.
class Team {
 public:
  explicit Team(int size) : claims_(size) {}
  int size() const { return static_cast<int>(claims_.size()); }

  void run(int parts, const std::function<void(int)>& part) {
    part_ = &part;
    unfinished_ = parts;
    for (int i = 1; i < parts; ++i) claims_[i].open.store(true, std::memory_order_release);
    wake_helpers();
    work_from(0);
    for (unsigned left = unfinished_; left > 0;) left = wait_for_change(unfinished_, left);
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

  void help(int thread) {
    move_to_place(thread);
    for (unsigned seen = 0; !dismissed_; seen = wait_for_change(calls_, seen)) {
      if (claim(thread)) work_from(thread);
    }
  }

  void dismiss() {
    dismissed_ = true;
    wake_helpers();
  }

 private:
  struct alignas(kLineBytes) Claim {
    std::atomic<bool> open = false;
  };

  void wake_helpers() {
    ++calls_;
    calls_.notify_all();
  }

  bool claim(int index) { return claims_[index].open && claims_[index].open.exchange(false); }

  // Does the thread's own part, and then any that nobody has begun.
  void work_from(int own) {
    do_part(own);
    for (int turn = 1; turn < size(); ++turn) {
      if (const int other = (own + turn) % size(); claim(other)) do_part(other);
    }
  }

  void do_part(int index) {
    within_part = true;
    try {
      (*part_)(index);
    } catch (...) {
      const std::lock_guard lock(failure_mutex_);
      failure_ = std::current_exception();
    }
    within_part = false;
    if (--unfinished_ == 0) unfinished_.notify_one();
  }

  std::vector<Claim> claims_;
  const std::function<void(int)>* part_ = nullptr;  // read only with a claim in hand
  std::atomic<bool> dismissed_ = false;
  std::atomic<unsigned> calls_ = 0;
  alignas(kLineBytes) std::atomic<unsigned> unfinished_ = 0;
  std::mutex failure_mutex_;
  std::exception_ptr failure_;
};

// Dismisses its helpers when it goes. They are not joined, since a forked child has none of them.
struct OwnTeam {
  ~OwnTeam() { team->dismiss(); }
  std::shared_ptr<Team> team;
};

thread_local std::unique_ptr<OwnTeam> own_team;

Team& team_of(int size) {
  [[maybe_unused]] static const int kOnce = pthread_atfork(nullptr, nullptr, [] { own_team = {}; });
  if (!own_team || own_team->team->size() < size) {
    own_team.reset(new OwnTeam{std::make_shared<Team>(size)});
    for (int i = 1; i < size; ++i) std::thread(&Team::help, own_team->team, i).detach();
  }
  return *own_team->team;
}

}  // namespace

void run_parts(int parts, const std::function<void(int)>& part) {
  if (!within_part) return team_of(parts).run(parts, part);
  for (int i = 0; i < parts; ++i) part(i);
}

}  // namespace cortado
