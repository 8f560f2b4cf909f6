#include "cluster/host/logs.h"

#include <spdlog/pattern_formatter.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <fstream>

#include "cluster/host/process.h"
#include "runtime/common/json.h"

namespace troupe {
namespace {

constexpr uintmax_t kMaxLogBytes = 64 << 20;

uintmax_t size_or_zero(const std::filesystem::path& file) {
  std::error_code missing;
  const uintmax_t size = std::filesystem::file_size(file, missing);
  return missing ? 0 : size;
}

void log_to(const std::filesystem::path& file) {
  const Descriptor log = open_log(file);
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) dup2(log.get(), stream);
}

// A message as members of a JSON object. One that is an object itself gives its own members.
class JsonMembers : public spdlog::custom_flag_formatter {
 public:
  void format(const spdlog::details::log_msg& log, const std::tm&, spdlog::memory_buf_t& out) override {
    const std::string_view text(log.payload.data(), log.payload.size());
    SortedJson members = text.starts_with('{') ? SortedJson::parse(text, nullptr, false) : SortedJson();
    if (!members.is_object() || members.empty()) members = {{"message", text}};
    const std::string object = members.dump(-1, ' ', false, SortedJson::error_handler_t::replace);
    out.append(object.data() + 1, object.data() + object.size() - 1);
  }
  std::unique_ptr<custom_flag_formatter> clone() const override { return std::make_unique<JsonMembers>(); }
};

// A message on one line, so that no text within it can pass for a line of the log.
class OneLine : public spdlog::custom_flag_formatter {
 public:
  void format(const spdlog::details::log_msg& log, const std::tm&, spdlog::memory_buf_t& out) override {
    for (const char c : log.payload) out.push_back(std::iscntrl(static_cast<unsigned char>(c)) ? ' ' : c);
  }
  std::unique_ptr<custom_flag_formatter> clone() const override { return std::make_unique<OneLine>(); }
};

}  // namespace

void start_logging(const std::string& source, const SharedConfig& settings) {
  auto formatter = std::make_unique<spdlog::pattern_formatter>();
  if (settings.json_logs) {
    formatter->add_flag<JsonMembers>('*').set_pattern(
        R"({"time":"%Y-%m-%dT%H:%M:%S.%e%z","level":"%l","node":"%n",%*})");
  } else {
    formatter->add_flag<OneLine>('*').set_pattern("%Y-%m-%d %H:%M:%S.%e %n %l: %*");
  }
  auto logger = std::make_shared<spdlog::logger>(source, std::make_shared<spdlog::sinks::stderr_sink_mt>());
  logger->set_formatter(std::move(formatter));
  spdlog::set_default_logger(std::move(logger));
  set_log_level(settings);
}

void set_log_level(const SharedConfig& settings) {
  spdlog::set_level(spdlog::level::from_str(settings.log_level));
}

void rotate_log(const std::filesystem::path& file) {
  if (size_or_zero(file) < kMaxLogBytes) return;
  std::filesystem::rename(file, file.string() + ".1");
  log_to(file);
}

void follow_rotated_log(const std::filesystem::path& file) {
  std::error_code missing;
  if (!std::filesystem::equivalent(file, "/proc/self/fd/2", missing) &&
      std::filesystem::exists(file, missing))
    log_to(file);
}

LogFollower::LogFollower(StateDir state) : state_(std::move(state)) {
  for (const std::string& node : state_.installed_nodes()) shown_[node] = size_or_zero(state_.log(node));
}

void LogFollower::show_news() {
  for (const std::string& node : state_.installed_nodes()) {
    uintmax_t& shown = shown_[node];
    if (size_or_zero(state_.log(node)) < shown) shown = 0;  // rotated
    std::ifstream log(state_.log(node));
    log.seekg(static_cast<std::streamoff>(shown));
    for (std::string line; std::getline(log, line) && !log.eof(); shown += line.size()) {
      line += '\n';
      std::fwrite(line.data(), 1, line.size(), stderr);
    }
  }
}

}  // namespace troupe
