#pragma once

// ThreadSanitizer can't see CAF's mailboxes, whose library is built without it. These tell it what CAF
// guarantees: an actor takes one turn at a time, and each turn follows the sending of its message.

#if defined(__has_feature)
#if __has_feature(thread_sanitizer)
#define TROUPE_THREAD_SANITIZER
#endif
#endif

#ifdef TROUPE_THREAD_SANITIZER
#include <sanitizer/tsan_interface.h>
extern "C" void AnnotateIgnoreWritesBegin(const char* file, int line);
extern "C" void AnnotateIgnoreWritesEnd(const char* file, int line);
#endif

namespace troupe {

inline void hand_over([[maybe_unused]] void* thing) {
#ifdef TROUPE_THREAD_SANITIZER
  __tsan_release(thing);
#endif
}

inline void take_over([[maybe_unused]] void* thing) {
#ifdef TROUPE_THREAD_SANITIZER
  __tsan_acquire(thing);
#endif
}

// As a message's last member, it tells the sanitizer that the message is made before it is destroyed. That
// matters for one that is never delivered.
struct Postmark {
  Postmark() = default;
  Postmark(const Postmark&) noexcept { hand_over(this); }
  Postmark& operator=(const Postmark&) = default;
  ~Postmark() { take_over(this); }
};

// For CAF's network thread, which runs no actor of ours. Reads are ignored too.
inline void leave_this_thread_unwatched() {
#ifdef TROUPE_THREAD_SANITIZER
  thread_local const struct Unwatched {
    Unwatched() { AnnotateIgnoreWritesBegin(__FILE__, __LINE__); }
    ~Unwatched() { AnnotateIgnoreWritesEnd(__FILE__, __LINE__); }
  } until_the_thread_ends;
#endif
}

}  // namespace troupe
