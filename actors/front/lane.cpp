#include "actors/front/lane.h"

#include "actors/front/request.h"

namespace troupe {
namespace {

constexpr size_t kBatchBytes = 1 << 20;
// A shorter prompt costs less to compute again than the step that its answers would wait.
constexpr int kLeastSharedPrompt = 32;

// An upper bound of the update's size in a message.
size_t bytes_of(const client::Update& update) {
  const auto of_piece = [](const client::Piece& piece) {
    return 128 + piece.bytes.size() + piece.text.size();
  };
  size_t bytes = 256 + (update.start ? std::span(update.start->prompt_token_ids).size_bytes() : 0);
  for (const auto* tokens : {&update.prompt, &update.tokens}) {
    for (const client::Token& token : *tokens) {
      bytes += token.delta.size() + of_piece(token.piece);
      for (const client::Piece& piece : token.top) bytes += of_piece(piece);
    }
  }
  if (update.finish) bytes += std::span(update.finish->values).size_bytes();
  return bytes + (update.failure ? update.failure->message.size() : 0);
}

}  // namespace

void Lane::start(const GroupKey& group, uint64_t first_id, std::shared_ptr<const Prepared> prepared,
                 Course course) {
  post([this, group, first_id, course, prepared = std::move(prepared)] {
    const bool shares_prompt = prepared->job.prompt_length >= kLeastSharedPrompt;
    for (int choice = 0; choice < prepared->request.n; ++choice) {
      const uint64_t id = first_id + choice;
      Request* leader = shares_prompt && choice > 0 ? requests_.at(first_id).get() : nullptr;
      (requests_[id] = std::make_shared<Request>(*this, group, id, choice, prepared))->start(leader, course);
    }
  });
}

void Lane::for_group(uint64_t first_id, std::function<void(Request&)> work) {
  post([this, first_id, work = std::move(work)] {
    const auto end = requests_.lower_bound(first_id + kMaxChoices);
    for (auto each = requests_.lower_bound(first_id); each != end; ++each) work(*each->second);
  });
}

void Lane::steer(uint64_t first_id, Course course) {
  for_group(first_id, [course](Request& request) { request.steer(course); });
}

void Lane::cancel(uint64_t first_id) { for_group(first_id, &Request::end); }

void Lane::advance(const std::string& worker, std::vector<wire::Progress> step) {
  post([this, worker, step = std::move(step)] {
    for (const wire::Progress& progress : step) {
      const auto request = requests_.find(progress.request);
      if (request != requests_.end()) request->second->advance(worker, progress);
    }
  });
}

void Lane::peer_lost(const LostPeer& lost) {
  for (const auto& [id, request] : requests_) request->peer_lost(lost);
}

void Lane::send(const GroupKey& group, client::Update update) {
  // A large update goes alone, so that it can fail no other.
  const size_t bytes = bytes_of(update);
  if (unsent_bytes_ + bytes > kBatchBytes) flush();
  unsent_[group.first].updates.push_back({group.second, std::move(update)});
  if ((unsent_bytes_ += bytes) > kBatchBytes) flush();
}

void Lane::flush() {
  unsent_bytes_ = 0;
  for (auto& [client, batch] : std::exchange(unsent_, {})) {
    if (network.connected(client)) network.send(client, std::move(batch));
  }
}

void Lane::end_turn() {
  flush();
  for (const uint64_t id : std::exchange(ended_, {})) requests_.erase(id);
}

}  // namespace troupe
