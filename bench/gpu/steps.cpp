// Times an engine's steps, with no cluster around it. `python -m bench.gpu` runs it.
// After each figure it prints all that it has as a line of JSON, so a run that is cut short loses only the
// rest.

#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <iostream>

#include "bench/gpu/driver.h"
#include "kernels/cuda/ceilings.h"
#include "runtime/common/json.h"
#include "runtime/engine/devices.h"
#include "runtime/engine/memory_plan.h"

namespace troupe::bench {
namespace {

constexpr int kRank = 16;
constexpr int kWarmSteps = 4;  // a shape's graph is recorded in its second
constexpr kernels::Sampling kTopP{.temperature = 1, .top_p = 0.9F};

struct Settings {
  explicit Settings(const Json& json)
      : model(json.at("model").get<std::string>()),
        device(json.at("device")),
        pool_bytes(json.at("pool_bytes")),
        checker_pool_bytes(json.at("checker_pool_bytes")),
        batches(json.at("batches")),
        context(json.at("context")),
        steps(json.at("steps")),
        product_size(json.at("product_size")) {}

  std::filesystem::path model;
  std::string device;
  size_t pool_bytes;
  size_t checker_pool_bytes;
  std::array<int, 3> batches;
  int context;
  int steps;
  int product_size;
};

void report(const Json& result) { std::cout << result << "\n" << std::flush; }

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// Only so that the benchmark can be tried without a GPU. bench/cpu measures a CPU properly.
kernels::GpuCeilings stand_in_ceilings() {
  std::vector<char> from(size_t{1} << 24, 1);
  std::vector<char> to(from.size(), 2);
  const auto began = std::chrono::steady_clock::now();
  std::memcpy(to.data(), from.data(), from.size());
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - began;
  const double rate = static_cast<double>(std::ranges::count(to, 1)) / took.count();
  return {"the CPU", 2 * rate, rate, 0};
}

size_t free_bytes(const std::string& device) {
  return open_device(device, {.shape = {1, 64, 64, 1, 1, 64, 64, 1}, .limits = {1, 1, 1}})
      ->memory()
      .free_bytes;
}

Json measure_ceilings(const Settings& settings) {
  const size_t free = free_bytes(settings.device);  // also refuses a device that the machine lacks
  kernels::GpuCeilings ceilings{};
  if (settings.device == "cpu") {
    ceilings = stand_in_ceilings();
  } else {
    const auto measure = reinterpret_cast<decltype(&troupe_cuda_measure_ceilings)>(
        cuda_symbol("troupe_cuda_measure_ceilings"));
    measure(std::stoi(settings.device.substr(std::strlen("cuda:"))), settings.product_size, &ceilings);
  }
  return {{"name", std::string(ceilings.name)},
          {"free_bytes", free},
          {"memory_bytes_per_second", ceilings.memory_bytes_per_second},
          {"upload_bytes_per_second", ceilings.upload_bytes_per_second},
          {"flops", ceilings.flops}};
}

// One engine's measurements.
class Session {
 public:
  Session(const Settings& settings, const Architecture& model)
      : settings_(settings), model_(model), driver_(model, settings.device, settings.pool_bytes) {}

  // Each request has an adapter of its own, of the `ranks` in turn. `last` receives the last one's answer.
  Json decode(int batch, const std::vector<int>& ranks, Answer* last = nullptr,
              const kernels::Sampling& sampling = kGreedy) {
    const std::vector<const Answer*> answers = start_decoding(batch, ranks, sampling);
    std::vector<double> seconds(settings_.steps);
    for (double& step : seconds) step = driver_.step();
    if (driver_.engine().stats().running != batch) refuse("the pool is too small for a batch of {}", batch);

    const kernels::ModelShape& shape = model_.shape;
    const size_t table_bytes = model_.tied_head ? 0 : sizeof(kernels::Bf16) * shape.vocab * shape.hidden;
    const size_t token_bytes = sizeof(kernels::Bf16) * 2 * shape.layers * shape.kv_heads * shape.head_size;
    size_t bytes = driver_.engine().device().plan().weight_bytes - table_bytes;
    for (const Answer* answer : answers) {
      const size_t mean_context = answer->prompt.size() + answer->scored.size() - settings_.steps / 2;
      bytes += driver_.pack_bytes(answer->adapter.rank) + mean_context * token_bytes;
    }
    if (last != nullptr) *last = *answers.back();
    driver_.clear();
    return {{"seconds", median(seconds)}, {"bytes", bytes}};
  }

  // Of eight prompts that are four contexts long together.
  double prefill_seconds(int rank) {
    std::vector<double> seconds(1 + settings_.steps / 4);
    for (double& round : seconds) {
      for (int number = 0; number < 8; ++number) driver_.start({rank, number}, settings_.context / 2, 1);
      round = driver_.run_until_ended();
      driver_.clear();
    }
    return median({seconds.begin() + 1, seconds.end()});
  }

  // The same adapters are asked for twice: first they are only in the node's memory, then in the pool.
  Json miss() {
    const int alone = 1000;
    const int beside_others = 2000;
    step_seconds_beside_arrivals(3000);  // records the graphs
    Json result{{"bytes", driver_.pack_bytes(kRank)}};
    for (const char* kind : {"miss", "hit"}) {
      result[kind] = {{"first_token_seconds", first_token_seconds(alone)},
                      {"step_seconds", step_seconds_beside_arrivals(beside_others)}};
    }
    return result;
  }

  // A short answer, which is quick to check.
  Answer short_answer() {
    const Answer& growing = driver_.start({kRank}, 80, 8);
    driver_.run_until_ended();
    Answer answer = growing;
    driver_.clear();
    return answer;
  }

 private:
  std::vector<const Answer*> start_decoding(int batch, const std::vector<int>& ranks,
                                            const kernels::Sampling& sampling = kGreedy) {
    std::vector<const Answer*> answers(batch);
    for (int number = 0; number < batch; ++number) {
      answers[number] = &driver_.start({ranks[number % ranks.size()], number},
                                       settings_.context - settings_.steps, 1024, sampling);
    }
    const auto is_warm = [](const Answer* answer) { return answer->scored.size() >= kWarmSteps; };
    while (!std::ranges::all_of(answers, is_warm)) driver_.step();
    return answers;
  }

  double first_token_seconds(int first_number) {
    std::vector<double> seconds;
    for (int number = first_number; number < first_number + settings_.steps / 2; ++number) {
      driver_.start({kRank, number}, 16, 1);
      seconds.push_back(driver_.run_until_ended());
      driver_.clear();
    }
    return median(seconds);
  }

  // A request of one token, for another adapter, arrives before every step.
  double step_seconds_beside_arrivals(int first_number) {
    start_decoding(settings_.batches[0], {kRank});
    std::vector<double> seconds;
    for (int number = first_number; number < first_number + settings_.steps; ++number) {
      driver_.start({kRank, number}, 1, 1);
      seconds.push_back(driver_.step());
    }
    driver_.clear();
    return median(seconds);
  }

  const Settings& settings_;
  const Architecture& model_;
  Driver driver_;
};

// The CPU back end, which the tests hold to PEFT, scores the answers again.
double largest_error(const Settings& settings, const Architecture& model,
                     const std::vector<Answer>& answers) {
  std::cerr << "checking answers on the CPU\n";
  Driver checker(model, "cpu", settings.checker_pool_bytes);
  double largest = 0;
  for (const Answer& answer : answers) largest = std::max(largest, checker.largest_error(answer));
  return largest;
}

std::array<int, 4> with_one(const std::array<int, 3>& batches) {
  return {1, batches[0], batches[1], batches[2]};
}

Json measure_bf16(const Settings& settings) {
  const Architecture model = read_architecture(settings.model);
  const int middle = settings.batches[1];
  std::vector<Answer> answers(2);
  Json result;
  {
    Session session(settings, model);
    const auto note = [&](const char* kind, int batch, Json step) {
      result["decode"][kind][std::to_string(batch)] = std::move(step);
      report(result);
    };
    for (const int batch : with_one(settings.batches))
      note("base", batch, session.decode(batch, {0}, batch == 1 ? answers.data() : nullptr));
    for (const int batch : settings.batches) note("adapters", batch, session.decode(batch, {kRank}));
    note("mixed", middle, session.decode(middle, {8, 16, 32, 64}, &answers[1]));
    for (const int batch : {1, middle}) note("sampled", batch, session.decode(batch, {0}, nullptr, kTopP));
    result["prefill_seconds"] = {{"base", session.prefill_seconds(0)},
                                 {"adapters", session.prefill_seconds(kRank)}};
    report(result);
    result["arrivals"] = session.miss();
    report(result);
  }
  result["largest_error"] = largest_error(settings, model, answers);
  return result;
}

// Base requests at each size of batch, in one packing.
Json measure_format(const Settings& settings, const std::string& name) {
  Architecture model = read_architecture(settings.model);
  const auto* named = std::ranges::find(kPackings, name, [](const auto& entry) { return entry.first; });
  if (named == kPackings.end()) refuse("there is no part named {}", name);
  pack_projections(model, named->second);
  Json result;
  std::vector<Answer> answers;
  {
    Session session(settings, model);
    for (const int batch : with_one(settings.batches)) {
      result["decode"][std::to_string(batch)] = session.decode(batch, {0});
      report(result);
    }
    answers.push_back(session.short_answer());
  }
  result["largest_error"] = largest_error(settings, model, answers);
  return result;
}

Json plan_nf4(const Settings& settings) {
  constexpr size_t kAmple = size_t{1} << 40;  // the pool's size is given
  const MemoryPlan plan =
      plan_memory(read_architecture(settings.model, Quantisation::nf4),
                  {.device = settings.device, .pool_bytes = settings.pool_bytes}, {kAmple, kAmple});
  return {{"planned_bytes", plan.total_bytes()}, {"allowance_bytes", plan.graph_bytes}};
}

Json measure(const std::string& part, const Settings& settings) {
  if (part == "nf4-plan") return plan_nf4(settings);
  if (part == "ceilings") return measure_ceilings(settings);
  return part == "bf16" ? measure_bf16(settings) : measure_format(settings, part);
}

}  // namespace
}  // namespace troupe::bench

int main(int count, char** arguments) {
  if (count != 3) {
    std::cerr << "usage: gpu_steps ceilings|bf16|nf4|fp8|int4|int8|nvfp4|mxfp4|nf4-plan SETTINGS_AS_JSON\n";
    return 2;
  }
  try {
    spdlog::set_default_logger(spdlog::stderr_logger_mt("stderr"));
    const troupe::bench::Settings settings(troupe::Json::parse(arguments[2]));
    troupe::bench::report(troupe::bench::measure(arguments[1], settings));
  } catch (const std::exception& error) {
    std::cerr << "gpu_steps: " << error.what() << "\n";
    return 1;
  }
}
