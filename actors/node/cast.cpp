#include "actors/node/cast.h"

#include <unistd.h>

#include "actors/deputy/deputy.h"
#include "actors/front/front.h"
#include "actors/node/agent.h"
#include "actors/worker/direct_fetch.h"
#include "actors/worker/worker.h"

namespace troupe {
namespace {

size_t default_cache_bytes() {
  return static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE) / 4;
}

bool is_only_head(const NodeSettings& settings) { return settings.head && !settings.head->election; }

}  // namespace

Cast::Cast(NodeSettings settings, PlatformFactory start_platform)
    : settings_(std::move(settings)),
      start_platform_(std::move(start_platform)),
      platform_(start_platform_()),
      network_(std::make_shared<Network>(*platform_, is_only_head(settings_) ? wire::kHead : settings_.name)),
      port_(platform_->listen({settings_.host, settings_.port})) {}

Cast::~Cast() {
  if (transfers_) transfers_->close();
  network_->close();
}

void Cast::start(std::unique_ptr<Transfers> transfers, const BaseModel& model,
                 const BackendFactory& make_backend, const Callback<bool>& on_ready) {
  transfers_ = std::move(transfers);
  wire::Member member{settings_.name,   network_->self(),          {settings_.host, port_},
                      getpid(),         wire::NodeState::starting, settings_.front || settings_.head,
                      settings_.standby};
  if (settings_.head) start_head(model, *settings_.head, on_ready);
  if (member.front) {
    const client::ModelInfo base{.name = settings_.model_name,
                                 .base = settings_.model_name,
                                 .family = model.architecture.family,
                                 .max_context = model.architecture.max_context,
                                 .vocab = model.architecture.shape.vocab};
    front_ = start_front(
        *network_, *transfers_,
        {base, model.text, model.identity.version, settings_.peer_timeout, settings_.usage_folder});
    connection_ = std::make_shared<client::Connection>(network_);
  }
  member.workers = start_workers(model, make_backend);
  agent_ =
      start_agent(*network_, {member, model.identity, settings_.head_addresses, on_ready, settings_.on_stop,
                              settings_.devices_elsewhere, [this] { return leads(); }});
  network_->set_routes({std::bind_front(&Cast::deliver, this), std::bind_front(&Cast::notify, this)});
  network_->send(network_->self(), wire::ToAgent(wire::Begin{}));
  if (deputy_) deputy_->begin();
}

void Cast::start_head(const BaseModel& model, const HeadSettings& head, const Callback<bool>& on_ready) {
  ImporterOptions imports{head.adapter_dirs, head.store_folder / "incoming", head.adapter_dirs_setting,
                          settings_.model_source};
  library_ = std::make_shared<Library>(head.store_folder, model.architecture, *model.text, std::move(imports),
                                       StoreOptions{head.election.has_value(), head.store_bucket});
  const HeadParts parts{*transfers_,      library_,
                        model.identity,   settings_.model_name,
                        head.autoscaling, head.election && settings_.head_addresses.size() > 1};
  if (!head.election) {
    head_ = std::make_unique<HeadActors>(*network_, parts);
    return;
  }
  const ElectionSettings& election = *head.election;
  deputy_ = start_deputy(*network_, {parts,
                                     election.etcd,
                                     start_platform_,
                                     {settings_.host, port_},
                                     election.address.port,
                                     election.address,
                                     election.first,
                                     election.log_bytes,
                                     on_ready});
}

bool Cast::leads() const { return head_ || (deputy_ && deputy_->leads()); }

std::vector<wire::WorkerCard> Cast::start_workers(const BaseModel& model,
                                                  const BackendFactory& make_backend) {
  std::vector<wire::WorkerCard> cards;
  for (const EngineOptions& options : settings_.workers) {
    const int slot = static_cast<int>(cards.size());
    const std::string group = options.shard.count > 1 ? settings_.groups.at(slot) : "";
    const auto device =
        std::make_shared<ModelShard>(model.architecture, *model.weights, options, make_backend);
    cards.push_back({device->plan().max_context, device->limits().slices, device->plan().tokens(), group,
                     options.shard.index, options.shard.count});
    if (!cache_) {
      const auto allocate = [device](size_t bytes) { return device->backend().allocate_host(bytes); };
      const size_t budget = settings_.host_cache_bytes ? settings_.host_cache_bytes : default_cache_bytes();
      cache_ =
          start_adapter_cache(*network_, *transfers_, {budget, model.architecture, model.weights, allocate});
    }
    workers_.push_back(start_worker(
        *network_, {slot, device, group, settings_.host, cache_.get(), lands_directly(*device, *transfers_),
                    settings_.step_timeout, settings_.on_failure, settings_.grammar_command}));
  }
  return cards;
}

void Cast::deliver(const Sender& from, wire::Body body) const {
  offer(from, body, front_.get(), "a front");
  offer(from, body, agent_.get(), "serving");
  HeadActors::offer_to(head_.get(), from, body);
  offer(from, body, deputy_.get(), "a head with etcd");
  offer(from, body, cache_.get(), "a worker");
  if (auto* letter = std::get_if<wire::ToWorker>(&body)) {
    if (static_cast<size_t>(letter->slot) >= workers_.size())
      refuse("this node has no worker {}", letter->slot);
    workers_[letter->slot]->deliver(from, std::move(letter->message));
  }
  if (auto* updates = std::get_if<wire::ToClient>(&body)) {
    if (!connection_) refuse("this node is not a front");
    connection_->subscribers()->deliver(std::move(*updates));
  }
}

void Cast::notify(const LostPeer& lost) const {
  if (lost.was_reached) transfers_->abort(lost.peer);
  if (connection_) connection_->subscribers()->lost(lost);
  if (lost.peer == network_->self()) return;
  if (front_) front_->notify(lost);
  agent_->notify(lost);
  if (head_) head_->notify(lost);
  for (const auto& worker : workers_) worker->notify(lost);
}

}  // namespace troupe
