// The two limits of any kernel: how fast these threads can read memory, and how fast they multiply.
#pragma once

#include "kernels/api.h"
#include "thread_pool.h"

namespace forerun {

// Bytes per second: the best of several ways to read 2 GiB of huge pages.
double read_bandwidth(ThreadPool& pool);

// Multiply-adds per second, on values in registers, with the instruction that this format uses.
double peak_arithmetic(const FormatKernels& format, ThreadPool& pool);

}  // namespace forerun
