#include "thread_pool.h"

#ifndef _WIN32
#include <pthread.h>
#endif

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <numeric>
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

// What belongs to one thread, in cache lines of its own.
struct alignas(128) Member {
  std::atomic<int> next{0};
  int end = 0;
  std::atomic<bool> joined{false};
  int64_t probes = 0;
};

// A worker stops helping after this many empty ranges in a row, or the looks would grow with the
// square of the threads. The caller looks at all, so none is left over.
constexpr int kPatience = 4;

// Steps through all threads, far from each other: slow cores tend to have neighbouring numbers.
int scattering_step(int threads) {
  int step = threads * 3 / 8 + 1;
  while (std::gcd(step, threads) != 1) ++step;
  return step;
}

}  // namespace

struct ThreadPool::Team {
  explicit Team(int size) : members(size) {}

  ~Team() {
    stopping = true;
    opened.notify();
    for (std::thread& worker : workers) worker.join();
  }

  bool take_from(Member& owner, int thread) {
    bool took = false;
    while (owner.next.load(std::memory_order_relaxed) < owner.end) {
      const int item = owner.next.fetch_add(1, std::memory_order_relaxed);
      if (item >= owner.end) break;
      call(context, item, thread);
      took = true;
    }
    return took;
  }

  void drain(int thread, int patience) {
    take_from(members[thread], thread);
    int looks = 0;
    for (int misses = 0; looks < active - 1 && misses < patience;) {
      misses = take_from(members[(thread + ++looks * step) % active], thread) ? 0 : misses + 1;
    }
    members[thread].probes += looks;
  }

  void work(int thread) {
    FloatMode mode;
    for (uint64_t done = 0;;) {
      uint64_t run = 0;
      opened.wait([&] { return ((run = open_run) != 0 && run != done) || stopping; });
      if (stopping) return;
      done = run;
      members[thread].joined = true;
      if (open_run == run && thread < active) drain(thread, kPatience);
      members[thread].joined = false;
      finished.notify();
    }
  }

  const int forks_at_start = forks;
  std::vector<Member> members;
  std::vector<std::thread> workers;
  // A worker gets all that it needs to know of a run in one cache line.
  alignas(128) std::atomic<uint64_t> open_run{0};  // 0 while none may be joined
  std::atomic<bool> stopping{false};
  const void* context = nullptr;
  Call call = nullptr;
  int active = 0;  // the threads that have a range
  int step = 1;
  uint64_t runs = 0;
  alignas(128) Signal opened;
  Signal finished;
};

ThreadPool::ThreadPool(int threads) : size_(threads) {
  require(threads >= 1 && threads <= kMaxThreads, "the thread count is out of range");
#ifndef _WIN32
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++forks; });
#endif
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
  const int active = team.active = std::min(items, size_);
  team.step = scattering_step(active);
  for (int thread = 0; thread < active; ++thread) {
    Member& member = team.members[thread];
    member.next.store(int(int64_t{items} * thread / active), std::memory_order_relaxed);
    member.end = int(int64_t{items} * (thread + 1) / active);
  }
  team.open_run = ++team.runs;
  team.opened.notify();
  team.drain(0, active);
  team.open_run = 0;
  for (const Member& member : team.members) {
    if (member.joined) team.finished.wait([&] { return !member.joined; });
  }
}

int64_t ThreadPool::probes() const {
  int64_t total = 0;
  for (int thread = 0; team_ && thread < size_; ++thread) total += team_->members[thread].probes;
  return total;
}

}  // namespace forerun
