#include "framework/distributed/local_ranks.hpp"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <sstream>

#include "cortado/device.hpp"
#include "cortado/require.hpp"
#include "data/files.hpp"
#include "framework/log_output.hpp"

namespace cortado::framework {
namespace {

// Holds a rank's number, the number of ranks, and the descriptor of their shared memory.
constexpr const char* kPlaceVariable = "CORTADO_LOCAL_RANK";
constexpr size_t kSlotBytes = 256 << 10;

void check_system(bool succeeded) {
  if (!succeeded) fail("cannot start the ranks: {}", std::strerror(errno));
}

// The shared memory: a barrier, then a slot for each rank.
struct Meeting {
  int rank = 0, count = 0;
  std::byte* memory = nullptr;

  size_t bytes() const { return (count + 1) * kSlotBytes; }
  pthread_barrier_t* barrier() const { return reinterpret_cast<pthread_barrier_t*>(memory); }
  std::byte* slot(int of) const { return memory + (of + 1) * kSlotBytes; }
  void map(int descriptor) {
    void* mapped = mmap(nullptr, bytes(), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    check_system(mapped != MAP_FAILED);
    memory = static_cast<std::byte*>(mapped);
  }
} meeting;

// Shows `own` to all ranks, a slot's worth at a time, and calls read(first, length) for each piece.
template <class T, class Read>
void share(const T* own, int count, const Read& read) {
  constexpr int kPiece = kSlotBytes / sizeof(T);
  for (int first = 0; first < count; first += kPiece) {
    const int length = std::min(kPiece, count - first);
    std::memcpy(meeting.slot(meeting.rank), own + first, length * sizeof(T));
    pthread_barrier_wait(meeting.barrier());
    read(first, length);
    pthread_barrier_wait(meeting.barrier());
  }
}

// Every rank adds in the same order, and so gets the same bits.
template <class T>
void sum_and_divide(T* values, int count, T divisor) {
  share(values, count, [&](int first, int length) {
    for (int i = 0; i < length; ++i) {
      T sum = 0;
      for (int of = 0; of < meeting.count; ++of) sum += reinterpret_cast<T*>(meeting.slot(of))[i];
      values[first + i] = sum / divisor;
    }
  });
}

void gather(const void* own, int bytes, void* all) {
  share(static_cast<const std::byte*>(own), bytes, [&](int first, int length) {
    for (int of = 0; of < meeting.count; ++of) {
      std::memcpy(static_cast<std::byte*>(all) + int64_t{of} * bytes + first, meeting.slot(of),
                  length);
    }
  });
}

void start(int* rank, int* count) {
  int descriptor = -1;
  std::istringstream(std::getenv(kPlaceVariable)) >> meeting.rank >> meeting.count >> descriptor;
  meeting.map(descriptor);
  *rank = meeting.rank;
  *count = meeting.count;
}

const HostCollectives kCollectives = {
    .start = start,
    .average_floats = [](float* values,
                         int count) { sum_and_divide<float>(values, count, meeting.count); },
    .sum_doubles = [](double* values, int count) { sum_and_divide(values, count, 1.0); },
    .gather = gather,
    .finish = [] { pthread_barrier_wait(meeting.barrier()); },
    .abort = [] { std::_Exit(1); }};

// Returns its descriptor, which the ranks inherit.
int make_shared_memory(int count) {
  meeting.count = count;
  const int descriptor = memfd_create("cortado-ranks", 0);
  check_system(descriptor >= 0 && ftruncate(descriptor, static_cast<off_t>(meeting.bytes())) == 0);
  meeting.map(descriptor);
  pthread_barrierattr_t across_processes;
  pthread_barrierattr_init(&across_processes);
  pthread_barrierattr_setpshared(&across_processes, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(meeting.barrier(), &across_processes, count);
  return descriptor;
}

// Runs this program again with the same arguments. The copy does not outlive this process.
pid_t start_copy(const sigset_t& blocked) {
  const std::string program = std::filesystem::read_symlink("/proc/self/exe");
  std::string line = data::read_file("/proc/self/cmdline");
  std::vector<char*> arguments;
  for (size_t at = 0; at < line.size(); at = line.find('\0', at) + 1)
    arguments.push_back(&line[at]);
  arguments.push_back(nullptr);
  const std::string failure = "cortado: cannot run " + program + "\n";
  const pid_t parent = getpid(), child = fork();
  check_system(child >= 0);
  if (child > 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  sigprocmask(SIG_UNBLOCK, &blocked, nullptr);
  if (getppid() == parent) execv(program.c_str(), arguments.data());
  std::ignore = write(STDERR_FILENO, failure.data(), failure.size());
  std::_Exit(1);
}

// A rank that exits with an error has printed it. One that a signal killed has not.
[[noreturn]] void end_after_failure(const std::vector<pid_t>& running, int rank, int status) {
  if (WIFSIGNALED(status)) {
    report_failure(fmt::format("rank {} died of signal {} ({}), so the others were ended", rank,
                               WTERMSIG(status), strsignal(WTERMSIG(status))));
  }
  for (const pid_t other : running) {
    if (other > 0) kill(other, SIGKILL);
  }
  while (wait(nullptr) > 0) {
  }
  std::_Exit(1);
}

sigset_t block_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGINT, SIGHUP, SIGTERM, SIGCHLD}) sigaddset(&signals, signal);
  std::signal(SIGCHLD, SIG_DFL);
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  return signals;
}

}  // namespace

void supervise_local_ranks(int count) {
  const sigset_t signals = block_signals();
  const int memory = make_shared_memory(count);
  const int threads = std::max(1, Device::cpu().processors / count);
  setenv("OMP_NUM_THREADS", std::to_string(threads).c_str(), /*replace=*/0);
  std::vector<pid_t> running(count);  // 0 once a rank is gone
  for (int rank = 0; rank < count; ++rank) {
    setenv(kPlaceVariable, fmt::format("{} {} {}", rank, count, memory).c_str(), 1);
    running[rank] = start_copy(signals);
  }
  for (int left = count; left > 0;) {
    siginfo_t received{};
    const int signal = sigwaitinfo(&signals, &received);
    // What comes from the terminal has reached the ranks too. A signal to one rank counts for all.
    if (signal > 0 && signal != SIGCHLD && received.si_code != SI_KERNEL && running[0] > 0) {
      kill(running[0], signal);
    }
    for (int rank = 0, status = 0; rank < count; ++rank) {
      if (running[rank] == 0 || waitpid(running[rank], &status, WNOHANG) <= 0) continue;
      running[rank] = 0;
      --left;
      if (status != 0) end_after_failure(running, rank, status);
    }
  }
  std::_Exit(0);
}

const HostCollectives* local_collectives() {
  return std::getenv(kPlaceVariable) != nullptr ? &kCollectives : nullptr;
}

}  // namespace cortado::framework
