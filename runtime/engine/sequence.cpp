#include "runtime/engine/sequence.h"

#include <limits>

namespace troupe {
namespace {

template <class Value>
void append_bytes(std::string& bytes, const Value* values, size_t count) {
  bytes.append(reinterpret_cast<const char*>(values), count * sizeof(Value));
}

}  // namespace

Sequence::Sequence(EngineRequest submitted, uint64_t arrival, int max_context, const CacheLayout& layout)
    : request(std::move(submitted)),
      layout(layout),
      share{request.tenant, request.tenant_weight},
      arrival(arrival),
      end(known() + (pools() ? 1 : std::min(request.max_new_tokens, max_context - known()))),
      next_to_deliver(request.score_prompt && request.prompt_length > 1 ? 1 : known()),
      history(request) {}

void Sequence::find_adapter_start() {
  if (adapter == nullptr || adapter->invocation.empty()) return;
  const std::span prompt = std::span(request.tokens).first(request.prompt_length);
  const std::vector<TokenId>& invocation = adapter->invocation;
  const auto last = std::find_end(prompt.begin(), prompt.end(), invocation.begin(), invocation.end());
  adapter_start =
      last == prompt.end() ? std::numeric_limits<int>::max() : static_cast<int>(last - prompt.begin());
}

void Sequence::use_long_rope(bool wanted) {
  if (wanted != long_rope) prefix_keys_.clear();
  long_rope = wanted;
}

PrefixKey Sequence::prefix_key(int page, int group) {
  while (std::ssize(prefix_keys_) <= page) {
    const int first = static_cast<int>(prefix_keys_.size()) * kernels::kPageTokens;
    const PrefixKey before =
        first == 0 ? sha256((long_rope ? "long:" : "short:") + request.cache_salt) : prefix_keys_.back();
    std::string bytes;
    append_bytes(bytes, before.data(), before.size());
    append_bytes(bytes, &request.tokens[first], kernels::kPageTokens);
    // Pages before an aLoRA adapter's start are the base's.
    if (adapter_at(first + kernels::kPageTokens - 1) != nullptr) {
      append_bytes(bytes, &adapter_start, 1);
      bytes += adapter->content;
    }
    prefix_keys_.push_back(sha256(bytes));
  }
  PrefixKey key = prefix_keys_[page];
  key[0] ^= group;
  key[1] ^= group >> 8;
  return key;
}

}  // namespace troupe
