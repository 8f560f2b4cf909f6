#pragma once

// Messages that never leave their process, and so may carry pointers and callbacks.

#include <memory>

#include "actors/protocol/messages.h"

namespace troupe {
class EngineThread;
class ModelText;
struct Pack;
}  // namespace troupe

namespace troupe::wire {

using PackPointer = std::shared_ptr<const Pack>;
using TextPointer = std::shared_ptr<const ModelText>;

struct WantPack {
  std::string content;
  std::string name;
  client::Callback<PackPointer> done;
  std::weak_ptr<EngineThread> landing_site;  // if the pack may go straight into this engine's pool
};

using CacheMessage = std::variant<ToCache, WantPack>;

// The request no longer waits: it has had its first token.
struct RequestRuns {
  uint64_t request = 0;
};

struct RequestEnded {
  uint64_t request = 0;
};

using FrontMessage = std::variant<ToFront, RequestRuns, RequestEnded>;

using RequestMessage = std::variant<Progress, Cancel>;

struct Encode {
  TextPointer text;
  client::Prompt prompt;
  bool with_pieces = false;
  int max_context = 0;  // unless it is 0, a prompt far beyond it is refused
  client::Callback<client::Tokenized> done;
};

struct Decode {
  TextPointer text;
  std::vector<TokenId> tokens;
  bool skip_special = false;
  client::Callback<std::string> done;
};

using TokenizerMessage = std::variant<Encode, Decode>;

}  // namespace troupe::wire
