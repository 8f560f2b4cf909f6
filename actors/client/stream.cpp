// The blocking forms of Client::generate.

#include <condition_variable>
#include <deque>

#include "actors/client/connection.h"
#include "troupe/client.h"

namespace troupe::client {

struct Stream::Buffer {
  std::shared_ptr<Connection> connection;  // for as long as the Stream lives
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Update> updates;
  size_t unread_tokens = 0;
  bool over = false;  // nothing more is added
  Generation generation;

  void add(Update update) {
    std::unique_lock lock(mutex);
    if (over) return;
    unread_tokens += update.tokens.size();
    const bool overrun = unread_tokens > kMaxUnreadTokens;
    if (overrun)
      update = {.failure = Failure{FailureKind::overloaded, "the stream's reader fell too far behind"},
                .last = true};
    over = update.last;
    updates.push_back(std::move(update));
    changed.notify_all();
    const Generation running = generation;
    lock.unlock();
    if (overrun) running.cancel();
  }
};

Stream::Stream(std::shared_ptr<Buffer> buffer, Generation generation)
    : buffer_(std::move(buffer)), generation_(std::move(generation)) {
  const std::lock_guard lock(buffer_->mutex);
  buffer_->generation = generation_;
}

Stream::~Stream() {
  if (!buffer_) return;
  cancel();
  buffer_->connection.reset();
}

std::optional<Update> Stream::next() {
  forbid_in_callback();
  std::unique_lock lock(buffer_->mutex);
  buffer_->changed.wait(lock, [&] { return buffer_->over || !buffer_->updates.empty(); });
  if (buffer_->updates.empty()) return std::nullopt;
  Update update = std::move(buffer_->updates.front());
  buffer_->updates.pop_front();
  buffer_->unread_tokens -= update.tokens.size();
  if (update.failure) throw Error(*update.failure);
  return update;
}

void Stream::cancel() {
  generation_.cancel();
  const std::lock_guard lock(buffer_->mutex);
  buffer_->over = true;
  buffer_->updates.clear();
  buffer_->changed.notify_all();
}

Stream Client::stream(Request request) const {
  const auto buffer = std::make_shared<Stream::Buffer>();
  buffer->connection = connection_;
  return {buffer, generate(std::move(request), [buffer](Update update) { buffer->add(std::move(update)); })};
}

Completion Client::complete(Request request) const {
  if (request.n != 1)
    throw Error({FailureKind::invalid, "complete() gives one answer; stream() gives n", "n"});
  Completion whole;
  for (Stream updates = stream(std::move(request)); auto update = updates.next();) {
    if (update->start) whole.start = std::move(*update->start);
    if (!update->prompt.empty()) whole.prompt = std::move(update->prompt);
    if (update->finish) whole.finish = *update->finish;
    for (Token& token : update->tokens) {
      whole.text += token.delta;
      whole.tokens.push_back(std::move(token));
    }
  }
  return whole;
}

}  // namespace troupe::client
