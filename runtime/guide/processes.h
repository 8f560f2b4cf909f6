#pragma once
// A worker's ends of its grammar processes.

#include <chrono>
#include <memory>
#include <mutex>
#include <vector>

#include "runtime/common/descriptor.h"
#include "runtime/guide/frames.h"

namespace troupe {

size_t mapped_bytes(int pid);

// Starts when it is first needed, and again if it has died. Any thread may call it.
class VocabularyProcess {
 public:
  // `command` must lead to serve_grammars().
  VocabularyProcess(std::vector<std::string> command, std::string vocabulary)
      : command_(std::move(command)), vocabulary_(std::move(vocabulary)) {}
  ~VocabularyProcess() { stop(); }

  // A socket to a new process, and its number.
  std::pair<Descriptor, uint64_t> fork();
  void kill(uint64_t number);
  // Its warming up counts as a grammar's work, so it is paused between turns until the first grammar's
  // process has started.
  void set_paused(bool paused);
  void mark_started();

  // An estimate of what the process holds.
  size_t memory_bytes() const { return (8 << 20) + 48 * vocabulary_.size(); }

 private:
  void stop();

  const std::vector<std::string> command_;
  const std::string vocabulary_;
  std::mutex mutex_;
  Descriptor socket_;
  int pid_ = 0;
  bool started_ = false;
  uint64_t forks_ = 0;
};

// It runs only during its turns. One thread at a time uses it.
class GrammarProcessLink {
 public:
  GrammarProcessLink(std::shared_ptr<VocabularyProcess> parent, const std::string& grammar);
  ~GrammarProcessLink();

  // Sends the orders, and lets it work until it has given `expected` frames or the deadline has passed.
  // Throws an Error if it has died.
  std::vector<Frame> take_turn(const std::string& orders, size_t expected,
                               std::chrono::steady_clock::time_point deadline);
  bool has_started() const { return pid_ != 0; }
  // Beyond what it shares with its parent, as of a moment ago.
  size_t own_bytes() const { return own_bytes_; }

 private:
  void exchange(std::chrono::milliseconds patience);

  const std::shared_ptr<VocabularyProcess> parent_;
  Descriptor socket_;
  uint64_t number_ = 0;
  int pid_ = 0;
  bool paused_ = false;
  size_t inherited_bytes_ = 0;
  size_t own_bytes_ = 0;
  std::chrono::steady_clock::time_point next_weighing_;
  std::string unsent_;
  std::string unread_;
};

}  // namespace troupe
