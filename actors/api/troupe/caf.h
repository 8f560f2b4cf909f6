#pragma once

// For programs that use CAF 0.17 themselves. Link caf_core beside troupe::client.

#include <caf/allowed_unsafe_message_type.hpp>
#include <caf/send.hpp>
#include <caf/typed_actor.hpp>

#include "troupe/client.h"

// It goes from the client's thread to an actor of the same process, so it needs no serializer.
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(troupe::client::Update)

namespace troupe::client {

// Gets each update with the Request::id of its request. Any typed actor with this among its messages is one.
using UpdateReceiver = caf::typed_actor<caf::reacts_to<std::string, Update>>;

inline Generation generate(const Client& client, Request request, const UpdateReceiver& receiver) {
  auto forward = [receiver, id = request.id](Update update) {
    caf::anon_send(receiver, id, std::move(update));
  };
  return client.generate(std::move(request), std::move(forward));
}

}  // namespace troupe::client
