// Runs a file of requests. They go through the routes of an HTTP front that lives in this process.

#include <spdlog/spdlog.h>

#include <condition_variable>

#include "cluster/command/batch_files.h"
#include "cluster/command/target.h"
#include "cluster/host/process.h"
#include "cluster/http/front.h"
#include "runtime/common/error.h"

namespace troupe {
namespace {

constexpr int kMaxBatchConcurrency = 4096;

struct BatchArguments {
  Target target;
  std::string input;
  std::string output;
  int concurrency = 0;
};

// A bar on a terminal, and otherwise a line now and then.
class BatchProgress {
 public:
  BatchProgress(size_t total, size_t earlier) : total_(total), earlier_(earlier), ended_(earlier) {}
  ~BatchProgress() { show(true); }

  size_t failed() const { return failed_; }
  void count_answer() { ++ended_; }

  void count_failure(const std::string& file, const BatchLine& line, const std::string& message) {
    constexpr size_t kMostShown = 100;
    ++ended_;
    if (++failed_ > kMostShown) return;
    fmt::print(stderr, "{}{}, line {}: {}\n", erase_line(), file, line.number, cell(message));
    if (failed_ == kMostShown) fmt::print(stderr, "Later failures are only in the output.\n");
  }

  void show(bool last = false) {
    constexpr size_t kWidth = 24;
    if (!last && !has_passed(next_)) return;
    next_ = from_now(period());
    const double seconds = std::chrono::duration<double>(from_now({}) - began_).count();
    const double rate = static_cast<double>(ended_ - earlier_) / seconds;
    const auto left = static_cast<int64_t>(rate > 0 ? static_cast<double>(total_ - ended_) / rate : 0);
    const std::string text =
        fmt::format("{}[{:<{}}] {}/{} lines, {} failed, {:.1f} a second{}{}", erase_line(),
                    std::string(kWidth * ended_ / total_, '#'), kWidth, ended_, total_, failed_, rate,
                    left > 0 && !last ? fmt::format(", {}:{:02} left", left / 60, left % 60) : "",
                    last || !terminal_ ? "\n" : "");
    std::fputs(text.c_str(), stderr);
  }

 private:
  const char* erase_line() const { return terminal_ ? "\r\x1B[K" : ""; }
  std::chrono::milliseconds period() const { return std::chrono::milliseconds(terminal_ ? 200 : 10'000); }

  const bool terminal_ = isatty(STDERR_FILENO);
  const size_t total_;
  const size_t earlier_;
  size_t ended_;
  size_t failed_ = 0;
  const Deadline began_ = from_now({});
  Deadline next_ = from_now(period());
};

// Enough to keep every worker's batch full. More would only make adapters compete for the pools.
size_t concurrency_for(const client::Status& status) {
  int running = 0;
  for (const client::NodeStatus& node : status.nodes) {
    for (const client::WorkerStatus& worker : node.workers)
      running += worker.shard == 0 ? worker.max_running : 0;
  }
  return std::clamp(running + running / 4, 16, kMaxBatchConcurrency / 2);
}

http::Options batch_front_options(const Target& target) {
  http::Options options = target.installed_front().value_or(target.record().front);
  options.host.clear();  // it listens nowhere
  options.tenants.clear();
  options.certificate = options.private_key = "";
  options.limits.connections = INT32_MAX;
  return options;
}

class BatchRun {
 public:
  BatchRun(const BatchArguments& arguments, BatchOutput& output, BatchProgress& progress)
      : arguments_(arguments),
        output_(output),
        progress_(progress),
        front_(batch_front_options(arguments.target)) {
    const client::Status status = arguments.target.client().status({.adapters = false});
    concurrency_ = arguments.concurrency ? arguments.concurrency : concurrency_for(status);
    front_.serve(arguments.target.client(), status.model);
  }

  void run(const std::vector<const BatchLine*>& lines) {
    for (auto next = lines.begin(); next != lines.end() || open_ > 0; progress_.show()) {
      if (stop_requested()) fail(ErrorKind::unavailable, "interrupted; the same command goes on from here");
      while (!retries_.empty() && has_passed(retries_.begin()->first))
        send(retries_.extract(retries_.begin()).mapped());
      for (; next != lines.end() && open_ < concurrency_; ++next, ++open_) send({*next});
      for (const Attempt& ended : wait()) settle(ended);
    }
  }

 private:
  struct Attempt {
    const BatchLine* line = nullptr;
    int number = 1;
    http::LocalReply reply;
  };

  void send(const Attempt& attempt) {
    const BatchLine& line = *attempt.line;
    front_.submit({.head = {.method = "POST",
                            .target = line.url,
                            .headers = {{"x-request-id", line.id}},
                            .peer = "cluster batch",
                            .trusted = true},
                   .body = line.body(),
                   .on_reply = [this, attempt](http::LocalReply reply) {
                     const std::lock_guard lock(mutex_);
                     ended_.push_back({attempt.line, attempt.number, std::move(reply)});
                     changed_.notify_one();
                   }});
  }

  std::vector<Attempt> wait() {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, std::chrono::milliseconds(100), [&] { return !ended_.empty(); });
    return std::exchange(ended_, {});
  }

  // A busy cluster is given about ten minutes, and one that is away half a minute.
  bool try_again(const Attempt& ended) {
    const int status = ended.reply.status;
    if (ended.number < (status == 429 ? 40 : status == 503 ? 6 : 0)) {
      const std::chrono::seconds pause(1 << std::min(ended.number - 1, 4));
      retries_.emplace(from_now(pause), Attempt{ended.line, ended.number + 1});
      return true;
    }
    // Every other line would fail too.
    if (status == 503 && !arguments_.target.client().status({.adapters = false}).healthy)
      fail(ErrorKind::unavailable, "no worker serves; once one does, the same command goes on from here");
    return false;
  }

  void settle(const Attempt& ended) {
    if (try_again(ended)) return;
    --open_;
    const BatchLine& line = *ended.line;
    const http::LocalReply& reply = ended.reply;
    const std::string response =
        fmt::format(R"({{"status_code":{},"request_id":"{}","body":{}}})", reply.status, line.id, reply.text);
    if (reply.status == 200) {
      output_.add(line, response);
      return progress_.count_answer();
    }
    const Json error = Json::parse(reply.text).at("error");
    const auto message = (error.is_object() ? error.at("message") : error).get<std::string>();
    output_.add(line, response, line.error("request_failed", message));
    progress_.count_failure(arguments_.input, line, message);
  }

  const BatchArguments& arguments_;
  BatchOutput& output_;
  BatchProgress& progress_;
  size_t concurrency_ = 0;
  size_t open_ = 0;  // lines that run, or wait to be tried again
  std::multimap<Deadline, Attempt> retries_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Attempt> ended_;
  http::Front front_;  // last, since it replies until it is gone
};

void run_batch(const BatchArguments& arguments) {
  if (arguments.target.is_url()) throw UsageError("batch needs a nodes.yaml, not a URL");
  const MappedFile input(arguments.input);
  const std::vector<BatchLine> lines = read_batch(input.bytes(), arguments.input);
  arguments.target.client();  // a cluster that doesn't run leaves the output as it is
  BatchOutput output(arguments.output, lines);
  const size_t earlier =
      std::ranges::count_if(lines, [&](const BatchLine& line) { return output.has(line); });
  if (earlier > 0) spdlog::info("{} has {} of the answers already", arguments.output, earlier);
  spdlog::set_level(spdlog::level::warn);  // or each request would get a line
  catch_stop_signals();

  BatchProgress progress(lines.size(), earlier);
  std::vector<const BatchLine*> wanted;
  for (const BatchLine& line : lines) {
    if (!line.fault.empty()) {
      output.add(line, "null", line.error("invalid_line", line.fault));
      progress.count_failure(arguments.input, line, line.fault);
    } else if (!output.has(line)) {
      wanted.push_back(&line);
    }
  }
  BatchRun(arguments, output, progress).run(wanted);
  output.sync();
  if (progress.failed() > 0)
    refuse("{} of {} lines failed; the same command tries only those again", progress.failed(), lines.size());
}

}  // namespace

void add_batch_command(const Command& program) {
  const Command command = program.subcommand("batch", "Answer a file of requests");
  auto& arguments = command.runs(run_batch);
  take_cluster(command, arguments.target.place);
  command.option("input", "A request on each line, as in OpenAI's batch files", arguments.input).required();
  command
      .option("--output,-o", "Gets a line for each; if it exists, the batch goes on from there",
              arguments.output)
      .required();
  command.option("--concurrency,-c", "Requests at once; default: what fills the workers",
                 number_into(arguments.concurrency, 1, kMaxBatchConcurrency));
}

}  // namespace troupe
