#pragma once

#include "actors/front/prepared.h"
#include "actors/system/actor.h"
#include "runtime/transfer/transfers.h"

namespace troupe {

struct FrontSettings {
  client::ModelInfo base;  // without the fields that come from the tokenizer's files
  TextPointer text;
  std::string version;  // of Troupe
  Milliseconds peer_timeout{};
  std::filesystem::path usage_folder;
};

// Takes clients' calls, and gives their requests to its lanes.
std::unique_ptr<Recipient<wire::ToFront>> start_front(Network& network, Transfers& transfers,
                                                      FrontSettings settings);

}  // namespace troupe
