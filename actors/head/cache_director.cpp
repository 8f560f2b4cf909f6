#include "actors/head/cache_director.h"

namespace troupe {
namespace {

constexpr size_t kHotAdapters = 16;
constexpr double kHotRequests = 100;  // within about a half-life

}  // namespace

void CacheDirector::report(const std::string& peer, const wire::CacheReport& report) {
  const Roster::Node* node = roster_.find(peer);
  if (!node) return;
  for (const auto& [content, held] : report.changes) caches_.set_held(node->id, content, held);
  retry_locating();
}

void CacheDirector::locate(const Sender& asker, wire::Locate question) {
  std::erase_if(locating_, [&](const auto& earlier) {
    return earlier.first.peer == asker.peer && earlier.second.content == question.content;
  });
  if (!try_to_answer(asker, question)) locating_.emplace_back(asker, std::move(question));
}

void CacheDirector::retry_locating() {
  std::erase_if(locating_,
                [this](const auto& waiting) { return try_to_answer(waiting.first, waiting.second); });
}

bool CacheDirector::try_to_answer(const Sender& asker, const wire::Locate& question) {
  FetchSource source{FetchSource::store};
  if (const Roster::Node* node = roster_.find(asker.peer)) {
    std::vector<NodeId> tried;
    for (const std::string& peer : question.tried) {
      if (const Roster::Node* other = roster_.find(peer)) tried.push_back(other->id);
    }
    source = caches_.choose_source(node->id, question.content, tried);
  }
  if (source.kind == FetchSource::wait) return false;
  owner_.network.answer(asker, source.kind == FetchSource::peer ? roster_.peer_of(source.node) : "");
  return true;
}

wire::Contents CacheDirector::hottest() { return {popularity_.hottest(kHotAdapters, 0, owner_.now())}; }

void CacheDirector::warm_successor(const wire::Succeed& change) const {
  for (const NodeId holder : holders(change.earlier))
    owner_.network.send(roster_.peer_of(holder), wire::ToCache(wire::Warm{{{change.content}}}));
}

void CacheDirector::replicate() {
  const std::vector<std::string> hot = popularity_.hottest(kHotAdapters, kHotRequests, owner_.now());
  copy_hot(hot);
  demote_cold(hot);
}

void CacheDirector::copy_hot(const std::vector<std::string>& hot) const {
  std::vector<const Roster::Node*> serving;
  for (const auto& [peer, node] : roster_.nodes()) {
    if (serves(node.member)) serving.push_back(&node);
  }
  for (const std::string& content : hot) {
    const std::span nodes = holders(content);
    if (nodes.size() != 1 || serving.size() < 2) continue;
    size_t choice = std::hash<std::string>()(content) % serving.size();
    if (serving[choice]->id == nodes[0]) choice = (choice + 1) % serving.size();
    owner_.network.send(serving[choice]->member.peer, wire::ToCache(wire::Warm{{{content}}}));
  }
}

void CacheDirector::demote_cold(const std::vector<std::string>& hot) {
  spread_.merge(caches_.take_replicated());
  std::erase_if(spread_, [&](const std::string& content) {
    if (std::ranges::count(hot, content)) return false;
    const std::span nodes = holders(content);
    for (size_t i = 1; i < nodes.size(); ++i)
      owner_.network.send(roster_.peer_of(nodes[i]), wire::ToCache(wire::Demote{content}));
    return true;
  });
}

}  // namespace troupe
