// A persistent pool in which the caller works too.
//
// Each thread takes items from a contiguous range of its own, so it can prefetch the next one, and
// then helps with the others' ranges, so faster cores take more items. A run waits only for threads
// that joined it: one that has lost its core to another process delays nothing that it has not
// started.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>

namespace forerun {

class ThreadPool {
 public:
  static constexpr int kMaxThreads = 1024;

  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return size_; }
  // How often a thread has looked at another's range. Each look is a cache miss.
  int64_t probes() const;

  // Calls body(item, thread) for each item in [0, items). The body must not throw.
  template <class Body>
  void run(int items, const Body& body) {
    dispatch(items, &body, [](const void* context, int item, int thread) {
      (*static_cast<const Body*>(context))(item, thread);
    });
  }

 private:
  using Call = void (*)(const void*, int, int);
  struct Team;

  void dispatch(int items, const void* context, Call call);
  void abandon_team_after_fork();

  int size_;
  std::mutex one_run_at_a_time_;
  std::unique_ptr<Team> team_;
};

}  // namespace forerun
