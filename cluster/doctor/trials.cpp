#include "cluster/doctor/trials.h"

#include <fmt/format.h>
#include <sys/prctl.h>

#include <algorithm>
#include <csignal>
#include <future>
#include <iostream>
#include <numeric>

#include "cluster/config/values.h"
#include "cluster/doctor/sample_model.h"
#include "cluster/host/process.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cuda_module.h"
#include "runtime/common/error.h"
#include "runtime/engine/devices.h"
#include "runtime/transfer/transfers.h"
#include "runtime/transfer/ucx_link.h"

namespace troupe::doctor {
namespace {

using kernels::Packing;

// Long, since for a GPU newer than the build knows, the driver first compiles the kernels.
constexpr auto kTimeForTrial = std::chrono::minutes(5);

std::string try_counting_gpus() {
  const auto count =
      reinterpret_cast<decltype(&troupe_cuda_device_count)>(cuda_symbol("troupe_cuda_device_count"));
  return std::to_string(count());
}

// Returns the difference, in words.
std::string require_agreement(const SampleModel& model, Engine& engine) {
  const double difference = model.difference_from_cpu(model.answer(engine));
  const std::string_view weights = name_of(model.packing());
  if (!(difference <= SampleModel::kTolerance)) {
    refuse(
        "wrong answers: in {}, a log-probability differs from the CPU's by {:.3f}; rounding explains {:.3f}",
        weights, difference, SampleModel::kTolerance);
  }
  return fmt::format("{:.3f} in {}", difference, weights);
}

std::string try_kernels(const std::string& device) {
  std::vector<std::string> differences;
  std::vector<Packing> packings(1);
  for (const auto& named : kPackings) packings.push_back(named.second);
  for (const Packing packing : packings) {
    const SampleModel model(packing);
    Engine engine(model.load(device), {});
    differences.push_back(require_agreement(model, engine));
  }
  return fmt::format("{}equals plain CPU code to within {}",
                     device == "cpu" ? kernels::cpu_instruction_sets().front() + " " : "",
                     fmt::join(differences, ", "));
}

struct Invitation {
  kernels::Shard shard;
  Ticket steps;
  Ticket packs;
};

// The secrets may hold any byte, so they come last.
std::string encode(const Invitation& invitation) {
  const auto& [shard, steps, packs] = invitation;
  return fmt::format("{} {} {} {} {}{}", shard.index, shard.count, steps.port, packs.port, steps.secret,
                     packs.secret);
}

Invitation read_invitation() {
  Invitation invitation{.steps = {LinkOptions().host}, .packs = {LinkOptions().host}};
  auto& [shard, steps, packs] = invitation;
  (std::cin >> shard.index >> shard.count >> steps.port >> packs.port).ignore();
  const std::string secrets(std::istreambuf_iterator<char>(std::cin), {});
  steps.secret = secrets.substr(0, secrets.size() / 2);
  packs.secret = secrets.substr(secrets.size() / 2);
  return invitation;
}

// It always ends by throwing. When all goes well, the cause is that its leader has gone.
[[noreturn]] void try_following(const std::string& device) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const auto [shard, steps, packs] = read_invitation();
  const auto loaded = SampleModel().load(device, shard);
  follow(*loaded, {connect_to_leader({}, steps, shard.index), connect_to_leader({}, packs, shard.index)});
}

// Each shard has a process, as when a node serves.
std::string try_shards(const std::vector<std::string>& devices) {
  const SampleModel model;
  const int count = static_cast<int>(devices.size());
  const auto leader = model.load(devices[0], {0, count});
  const LeaderLink steps = listen_for_followers({}, count);
  const LeaderLink packs = listen_for_followers({}, count);
  const GroupLinks links{steps.link, packs.link};
  std::vector<std::future<void>> followers;  // they end with the engine
  for (int index = 1; index < count; ++index) {
    followers.push_back(std::async(std::launch::async, [&, index] {
      const CommandResult end = run_command({this_program(), "internal", "trial", "follower", devices[index]},
                                            encode({{index, count}, steps.invitation, packs.invitation}));
      break_group(*leader, links, fmt::format("{}: {}", devices[index], end.last_line()));
    }));
  }
  Engine engine(leader, links);
  return "equal one CPU to within " + require_agreement(model, engine);
}

std::string try_nccl(const std::string& device) {
  struct Alone : kernels::Peers {
    void all_reduce(std::span<float>) override {}
    void broadcast(std::span<std::byte>) override {}
  };
  SampleModel().load(device)->backend().join_group(std::make_shared<Alone>());
  return "forms a group of one";
}

std::string try_ucx(const std::string& host) {
  std::vector<uint32_t> sent(1 << 20);
  std::iota(sent.begin(), sent.end(), 0);
  std::vector<uint32_t> received(sent.size());
  UcxTransfers sender({.host = host});
  UcxTransfers receiver({.host = host});
  const std::string transports = receiver.fetch(sender.offer({std::as_bytes(std::span(sent))}),
                                                std::as_writable_bytes(std::span(received)));
  if (received != sent) refuse("the bytes that arrived are not those that were sent");
  return fmt::format("UCX {} moves data over {}; adapters for a GPU land {}", ucx_version(), transports,
                     receiver.reaches_gpu_memory() ? "directly in its pages" : "in RAM first");
}

std::string try_kind(const std::string& kind, const std::string& subject) {
  if (kind == "gpus") return try_counting_gpus();
  if (kind == "kernels") return try_kernels(subject);
  if (kind == "shards") return try_shards(split_list(subject));
  if (kind == "follower") try_following(subject);
  if (kind == "nccl") return try_nccl(subject);
  if (kind == "ucx") return try_ucx(subject);
  refuse("unknown trial {}", kind);
}

}  // namespace

Outcome run_trial(const std::string& kind, const std::string& subject) {
  std::vector<std::string> command = {this_program(), "internal", "trial", kind};
  if (!subject.empty()) command.push_back(subject);
  const CommandResult result = run_command(command, {}, from_now(kTimeForTrial));
  const std::string text = result.last_line();
  if (result.failure.empty()) return {true, text};
  return {false, text.empty() ? "the process that tried it " + result.failure : text};
}

// On a new line, since NCCL may have printed too.
int perform_trial(const std::string& kind, const std::string& subject) {
  try {
    fmt::print("\n{}\n", try_kind(kind, subject));
    return 0;
  } catch (const std::exception& error) {
    std::string cause = error.what();
    std::ranges::replace(cause, '\n', ' ');
    fmt::print("\n{}\n", cause);
    return 1;
  }
}

}  // namespace troupe::doctor
