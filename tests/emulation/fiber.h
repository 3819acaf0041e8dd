// A thread of control that runs only when switched to, and that ThreadSanitizer takes for a real
// thread. A switch orders no memory in its eyes: only `release` and `acquire` do.
#pragma once

#include <sys/mman.h>
#include <ucontext.h>

#include <cstddef>

// Weak, so that one uninstrumented runtime serves the plain build and both sanitized ones.
extern "C" {
__attribute__((weak)) void* __tsan_get_current_fiber();
__attribute__((weak)) void* __tsan_create_fiber(unsigned flags);
__attribute__((weak)) void __tsan_switch_to_fiber(void* fiber, unsigned flags);
__attribute__((weak)) void __tsan_acquire(void* address);
__attribute__((weak)) void __tsan_release(void* address);
}

namespace emulation {

inline void release(void* point) {
  if (__tsan_release) __tsan_release(point);
}

inline void acquire(void* point) {
  if (__tsan_acquire) __tsan_acquire(point);
}

class Fiber {
 public:
  // Makes this stand for the calling thread.
  void adopt_caller() {
    if (__tsan_get_current_fiber) identity_ = __tsan_get_current_fiber();
  }

  // The next switch to this fiber calls `entry`, which must not return.
  void restart(void (*entry)()) {
    if (!stack_) {
      stack_ =
          mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (__tsan_create_fiber) identity_ = __tsan_create_fiber(0);
    }
    getcontext(&start_);
    start_.uc_stack = {stack_, 0, kStackBytes};
    makecontext(&start_, entry, 0);
    fresh_ = true;
  }

  // swapcontext makes a system call each time, and a kernel switches at every shuffle.
  __attribute__((noinline)) void switch_to(Fiber& other) {
    if (__builtin_setjmp(resume_) == 0) other.enter();
  }

 private:
  static constexpr size_t kStackBytes = 256 << 10;
  static constexpr unsigned kNoSync = 1;

  [[noreturn]] __attribute__((noinline)) void enter() {
    if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(identity_, kNoSync);
    if (fresh_) {
      fresh_ = false;
      setcontext(&start_);
    }
    __builtin_longjmp(resume_, 1);
  }

  void* resume_[5];
  bool fresh_ = false;
  void* identity_ = nullptr;
  void* stack_ = nullptr;
  ucontext_t start_;
};

}  // namespace emulation
