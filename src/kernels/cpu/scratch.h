#pragma once

namespace headrace::cpu {

// The calling thread's kThreadScratchBytes, which keep their contents between tasks.
float* thread_scratch();

// kSharedScratchBytes that belong to the caller of a kernel, and that all its tasks may use.
float* shared_scratch();

}  // namespace headrace::cpu
