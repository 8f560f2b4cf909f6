#include "cluster/node/join_service.h"

#include <spdlog/spdlog.h>
#include <sys/socket.h>

#include <algorithm>
#include <future>

#include "cluster/host/key_files.h"
#include "cluster/host/network.h"
#include "cluster/host/process.h"
#include "runtime/common/error.h"

namespace troupe {

JoinService::JoinService(StateDir state, NodeSpec head, client::Client client)
    : state_(std::move(state)),
      head_(std::move(head)),
      client_(std::move(client)),
      authority_(state_.authority(), state_.authority_key()),
      listener_(listen_on({head_.node.host, head_.head->join_port})),
      thread_([this](const std::stop_token& stop) { accept_until(stop); }) {}

JoinService::~JoinService() {
  thread_.request_stop();
  shutdown(listener_.get(), SHUT_RDWR);
}

// One at a time, each for a few seconds at most: machines join rarely.
void JoinService::accept_until(const std::stop_token& stop) const {
  while (!stop.stop_requested()) {
    const Descriptor peer(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!peer) {
      if (!stop.stop_requested()) nap(std::chrono::milliseconds(100));
      continue;
    }
    const auto hang_up = [&] { shutdown(peer.get(), SHUT_RDWR); };
    const std::stop_callback on_stop(stop, hang_up);
    const auto talk = std::async(std::launch::async, [&] { talk_to(peer); });
    if (talk.wait_for(std::chrono::seconds(10)) != std::future_status::ready) hang_up();
  }
}

void JoinService::talk_to(const Descriptor& peer) const {
  try {
    const JoinChannel channel(peer, authority_);
    const auto request = decode_record<JoinRequest>(channel.receive(), "its request");
    try {
      channel.send(encode_record(admit(channel.claim(), request)));
    } catch (const std::exception& error) {
      channel.send(encode_record(JoinReply{.error = error.what()}));
      throw;
    }
  } catch (const std::exception& error) {
    spdlog::warn("a machine could not join: {}", error.what());
  }
}

JoinReply JoinService::admit(const JoinClaim& claim, const JoinRequest& request) const {
  const std::filesystem::path used = state_.used_tokens() / claim.id;
  if (std::filesystem::exists(used)) fail(ErrorKind::forbidden, "this token has been used already");
  if (std::time(nullptr) >= claim.expires) fail(ErrorKind::forbidden, "this token has expired");
  if (request.version != kVersion)
    refuse("it runs Troupe {}, and the cluster runs {}", request.version, kVersion);
  check_node_name(request.name);
  if (is_taken(request.name))
    fail(ErrorKind::conflict, "the cluster has a node named '{}' already", request.name);

  write_durably(used, request.name);
  spdlog::info("gave node {} its keys", request.name);
  return {.shared = head_.shared,
          .head_address = {head_.node.host, head_.node.port},
          .heads = head_.heads,
          .standby = claim.standby,
          .files = issue_node_files(authority_, request.name)};
}

bool JoinService::is_taken(const std::string& name) const {
  const auto listed = load_or_default<HeadPlan>(state_.head_plan()).members;
  return std::ranges::count(listed, name, &Member::name) ||
         std::ranges::any_of(client_.status({.adapters = false}).nodes, [&](const client::NodeStatus& node) {
           return node.name == name && node.state != client::NodeState::drained &&
                  node.state != client::NodeState::down;
         });
}

}  // namespace troupe
