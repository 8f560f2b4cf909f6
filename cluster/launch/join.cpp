#include "cluster/host/network.h"
#include "cluster/host/operations.h"
#include "cluster/keys/join_token.h"
#include "cluster/launch/launch.h"
#include "cluster/launch/session.h"
#include "runtime/common/error.h"
#include "runtime/source/source.h"

namespace troupe {
namespace {

void enrol(const StateDir& state, const JoinOptions& options) {
  const std::string& name = options.node.name;
  if (lock_holder(state.lock(name))) fail(ErrorKind::conflict, "node {} runs here already", name);
  const JoinToken token = JoinToken::parse(options.token);
  const Descriptor socket = connect_to(token.address, std::chrono::seconds(30));
  const JoinChannel channel(socket, token);
  channel.send(encode_record(JoinRequest{name, std::string(kVersion)}));
  const auto reply = decode_record<JoinReply>(channel.receive(), "the head's reply");
  if (!reply.error.empty()) fail(ErrorKind::forbidden, "the head refused this node: {}", reply.error);

  NodeSpec spec{.node = options.node,
                .shared = reply.shared,
                .program = this_program(),
                .head_address = reply.head_address,
                .heads = reply.heads};
  spec.node.standby = reply.standby;
  if (spec.node.host.empty()) spec.node.host = local_host_of(socket);
  spec = perform(state, {.operation = HostOperation::plan, .specs = {spec}})[0].spec;
  if (spec.shared.tensor_parallel > 1)
    spec.seats = form_groups({spec.node}, spec.shared.tensor_parallel)[name];
  perform(state, {.operation = HostOperation::install, .specs = {spec}, .files = reply.files});
}

}  // namespace

void join_cluster(const JoinOptions& options) {
  const StateDir state(options.state_dir);
  const std::string& name = options.node.name;
  const auto stop = [&] { bring_down(state); };
  const auto start = [&] {
    if (std::filesystem::exists(state.authority_key())) {
      refuse("{} belongs to a cluster's head; give another --state-dir", state.root().string());
    }
    if (!options.token.empty()) enrol(state, options);
    auto spec = load_record<NodeSpec>(state.spec(name));
    if (!spec)
      refuse("node {} has not joined from {} before, so it needs a token", name, state.root().string());
    spec->program = this_program();
    const std::string& model = options.model.empty() ? spec->shared.model : options.model;
    if (!options.model.empty() || spec->model_folder.empty()) {
      spec->model_folder = resolve_model(model, spec->shared.model_files(), {.cancel = &stop_requested()});
    }
    save_record(state.spec(name), *spec);
    try {
      perform(state, {.operation = HostOperation::start, .names = {name}, .show_logs = true});
    } catch (const Error&) {
      stop();
      throw;
    }
    fmt::print("node {} has joined\n", name);
    std::fflush(stdout);
  };
  Session{state, options.detach, start, [&] { return std::filesystem::exists(state.wanted(name)); }, stop}
      .run();
}

}  // namespace troupe
