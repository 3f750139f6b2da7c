// The yardstick for plain decoding: how fast these threads can read memory at all.
#pragma once

#include "thread_pool.h"

namespace forerun {

// Bytes per second: the best of several ways to read 2 GiB of huge pages.
double read_bandwidth(ThreadPool& pool);

}  // namespace forerun
