#include "runtime/guide/processes.h"

#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <fstream>

#include "runtime/common/error.h"
#include "runtime/common/spawn.h"

namespace troupe {
namespace {

std::pair<Descriptor, Descriptor> connected_sockets() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    fail(ErrorKind::unavailable, "cannot start a grammar's process: {}", std::strerror(errno));
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

}  // namespace

size_t mapped_bytes(int pid) {
  size_t pages = 0;
  std::ifstream(fmt::format("/proc/{}/statm", pid)) >> pages;
  return pages * getpagesize();
}

std::pair<Descriptor, uint64_t> VocabularyProcess::fork() {
  auto [ours, theirs] = connected_sockets();
  const std::lock_guard lock(mutex_);
  if (!started_ && pid_ != 0) ::kill(pid_, SIGCONT);
  const Frame order{.kind = Frame::Kind::fork, .number = ++forks_};
  if (!socket_ || !send_frame(socket_.get(), order, theirs.get())) {
    stop();
    auto [socket, input] = connected_sockets();
    pid_ = spawn(command_, {input.get(), STDERR_FILENO, STDERR_FILENO}, POSIX_SPAWN_SETSID);
    input = Descriptor();
    socket_ = std::move(socket);
    // If it has died again, the new socket will show that.
    if (send_frame(socket_.get(), {.kind = Frame::Kind::vocabulary, .bytes = vocabulary_}))
      send_frame(socket_.get(), order, theirs.get());
  }
  return {std::move(ours), order.number};
}

void VocabularyProcess::kill(uint64_t number) {
  const std::lock_guard lock(mutex_);
  if (!started_ && pid_ != 0) ::kill(pid_, SIGCONT);  // or its socket might fill up
  send_frame(socket_.get(), {.kind = Frame::Kind::kill, .number = number});
}

void VocabularyProcess::set_paused(bool paused) {
  const std::lock_guard lock(mutex_);
  if (!started_ && pid_ != 0) ::kill(pid_, paused ? SIGSTOP : SIGCONT);
}

void VocabularyProcess::mark_started() {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(started_, true) && pid_ != 0) ::kill(pid_, SIGCONT);
}

// Its grammars' processes end with it.
void VocabularyProcess::stop() {
  started_ = false;
  socket_ = Descriptor();
  if (pid_ == 0) return;
  ::kill(pid_, SIGKILL);
  waitpid(std::exchange(pid_, 0), nullptr, 0);
}

GrammarProcessLink::GrammarProcessLink(std::shared_ptr<VocabularyProcess> parent, const std::string& grammar)
    : parent_(std::move(parent)), unsent_(encode_frame({.kind = Frame::Kind::grammar, .bytes = grammar})) {}

GrammarProcessLink::~GrammarProcessLink() {
  if (number_ != 0) parent_->kill(number_);
}

std::vector<Frame> GrammarProcessLink::take_turn(const std::string& orders, size_t expected,
                                                 std::chrono::steady_clock::time_point deadline) {
  using namespace std::chrono;
  if (!socket_) std::tie(socket_, number_) = parent_->fork();
  if (pid_ == 0) parent_->set_paused(false);
  unsent_ += orders;
  if (std::exchange(paused_, false)) {
    exchange(milliseconds(0));  // which finds out whether it is still there
    ::kill(pid_, SIGCONT);
  }
  std::vector<Frame> frames;
  while (true) {
    while (std::optional<Frame> frame = take_frame(unread_)) {
      if (frame->kind == Frame::Kind::hello) {
        inherited_bytes_ = mapped_bytes(pid_ = static_cast<int>(frame->number));
        parent_->mark_started();
      } else {
        frames.push_back(std::move(*frame));
      }
    }
    if (frames.size() >= expected || (!frames.empty() && frames.back().kind == Frame::Kind::refusal)) break;
    const auto left = ceil<milliseconds>(deadline - steady_clock::now());
    if (left <= milliseconds(0)) {
      paused_ = pid_ != 0;
      if (paused_) ::kill(pid_, SIGSTOP);
      if (!paused_) parent_->set_paused(true);
      break;
    }
    exchange(left);
  }
  // Measuring its memory takes longer than most masks do, so that is done only now and then.
  if (pid_ != 0 && (paused_ || deadline > next_weighing_)) {
    own_bytes_ = std::max(mapped_bytes(pid_), inherited_bytes_) - inherited_bytes_;
    next_weighing_ = deadline + seconds(1);
  }
  return frames;
}

// It gets no work until its id is known, since only then can it be paused.
void GrammarProcessLink::exchange(std::chrono::milliseconds patience) {
  if (pid_ != 0 && !unsent_.empty()) {
    const ssize_t sent = send(socket_.get(), unsent_.data(), unsent_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    // It ended between two orders, so the cause lies elsewhere, and the request may try again.
    if (sent < 0 && errno == EPIPE) fail(ErrorKind::unavailable, "the grammar's process was killed");
    unsent_.erase(0, std::max<ssize_t>(sent, 0));
  }
  pollfd watch{socket_.get(), static_cast<short>(pid_ != 0 && !unsent_.empty() ? POLLIN | POLLOUT : POLLIN)};
  if (poll(&watch, 1, static_cast<int>(patience.count())) <= 0 || watch.revents == POLLOUT) return;
  std::array<char, 64 << 10> bytes;
  const ssize_t count = recv(socket_.get(), bytes.data(), bytes.size(), MSG_DONTWAIT);
  if (count > 0) return void(unread_.append(bytes.data(), count));
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
  if (pid_ == 0) fail(ErrorKind::unavailable, "the grammar's process could not start");
  refuse("the grammar's process died at its work; the grammar may be too large or too deep");
}

}  // namespace troupe
