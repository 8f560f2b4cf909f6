#pragma once

#include <mutex>

#include "actors/front/prepared.h"

namespace troupe {

// `rendered` is the chat as its template wrote it. This may take half a second, and refuses by its field what
// can't be enforced.
Guidance guidance_for(const ModelText& text, const std::optional<client::Chat>& chat,
                      std::string_view rendered, const std::optional<client::Constraint>& constraint);

// Of the special tokens, a grammar may use only those that mark calls and thinking.
std::string packed_vocabulary(const ModelText& text);

// Remembers the hash of each living tokenizer's packed vocabulary. Any thread may call it.
class VocabularyHashes {
 public:
  std::string of(const ModelText& text);

 private:
  std::mutex mutex_;
  std::map<std::weak_ptr<const void>, std::string, std::owner_less<>> hashes_;
};

}  // namespace troupe
