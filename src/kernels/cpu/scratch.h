#pragma once

namespace headrace::cpu {

// The calling thread's kThreadScratchBytes, which keep their contents between tasks.
float* thread_scratch();

}  // namespace headrace::cpu
