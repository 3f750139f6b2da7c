#include "thread_pool.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <thread>
#include <vector>

#include "support.h"

namespace forerun {
namespace {

// Long enough to span the gaps within a pass; between passes, threads go to sleep.
constexpr std::chrono::microseconds kSpinTime{100};

std::atomic<int> forks{0};

void relax() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Waits for a condition on atomics: spinning at first, then asleep.
class Signal {
 public:
  template <class Condition>
  void wait(Condition ready) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    for (int spins = 1; !ready(); ++spins) {
      relax();
      if (spins % 32 == 0 && std::chrono::steady_clock::now() > deadline) {
        std::unique_lock lock(mutex_);
        ++sleepers_;
        wake_.wait(lock, ready);
        --sleepers_;
        return;
      }
    }
  }

  void notify() {
    if (sleepers_ == 0) return;
    {
      std::lock_guard lock(mutex_);
    }  // a sleeper is now either waiting or about to see the change
    wake_.notify_all();
  }

 private:
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

struct alignas(128) Range {
  std::atomic<int> next{0};
  int end = 0;
};

}  // namespace

struct ThreadPool::Team {
  explicit Team(int size) : ranges(size) {}

  ~Team() {
    stopping = true;
    opened.notify();
    for (std::thread& worker : workers) worker.join();
  }

  void drain(int thread) {
    for (size_t i = 0; i < ranges.size(); ++i) {
      Range& range = ranges[(thread + i) % ranges.size()];
      while (range.next.load(std::memory_order_relaxed) < range.end) {
        const int item = range.next.fetch_add(1, std::memory_order_relaxed);
        if (item < range.end) call(context, item, thread);
      }
    }
  }

  void work(int thread) {
    FloatMode mode;
    for (uint64_t done = 0;;) {
      uint64_t run = 0;
      opened.wait([&] { return ((run = open_run) != 0 && run != done) || stopping; });
      if (stopping) return;
      ++helpers;
      if (open_run == run) drain(thread);
      if (--helpers == 0) finished.notify();
      done = run;
    }
  }

  const int forks_at_start = forks;
  std::vector<Range> ranges;
  const void* context = nullptr;
  Call call = nullptr;
  uint64_t runs = 0;
  alignas(128) std::atomic<uint64_t> open_run{0};  // 0 while none may be joined
  std::atomic<bool> stopping{false};
  alignas(128) std::atomic<int> helpers{0};
  Signal opened, finished;
  std::vector<std::thread> workers;
};

ThreadPool::ThreadPool(int threads) : size_(threads) {
  require(threads >= 1 && threads <= kMaxThreads, "the thread count is out of range");
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++forks; });
}

ThreadPool::~ThreadPool() { abandon_team_after_fork(); }

// A forked child has none of the workers, and their locks may be held for ever.
void ThreadPool::abandon_team_after_fork() {
  if (team_ && team_->forks_at_start != forks) (void)team_.release();
}

void ThreadPool::dispatch(int items, const void* context, Call call) {
  if (items <= 1 || size_ == 1) {
    for (int item = 0; item < items; ++item) call(context, item, 0);
    return;
  }
  std::lock_guard lock(one_run_at_a_time_);
  abandon_team_after_fork();
  if (!team_) {
    team_ = std::make_unique<Team>(size_);
    for (int thread = 1; thread < size_; ++thread) {
      team_->workers.emplace_back(&Team::work, team_.get(), thread);
    }
  }
  Team& team = *team_;
  team.context = context;
  team.call = call;
  for (int thread = 0; thread < size_; ++thread) {
    team.ranges[thread].next.store(int(int64_t{items} * thread / size_), std::memory_order_relaxed);
    team.ranges[thread].end = int(int64_t{items} * (thread + 1) / size_);
  }
  team.open_run = ++team.runs;
  team.opened.notify();
  team.drain(0);
  team.open_run = 0;
  team.finished.wait([&] { return team.helpers == 0; });
}

}  // namespace forerun
