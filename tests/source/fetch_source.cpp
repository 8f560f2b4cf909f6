// fetch_source model|text|adapter SOURCE [MAX_BYTES] prints the local folder, or an error and its kind.
// fetch_source bucket ADDRESS takes a call from each line of its input, and prints a line for it.
// fetch_source urls BUCKET prints where requests for it and for a role would go, and sends none.
// SIGINT cancels it.

#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <csignal>
#include <iomanip>
#include <iostream>

#include "runtime/common/error.h"
#include "runtime/common/files.h"
#include "runtime/source/aws_profile.h"
#include "runtime/source/bucket.h"

namespace {

using namespace troupe;

std::atomic<bool> interrupted;

std::string describe(const Error& error) {
  constexpr const char* kKinds[] = {"invalid",    "not_found",   "conflict", "forbidden",
                                    "overloaded", "unavailable", "internal"};
  return fmt::format("{}: {}", kKinds[static_cast<int>(error.kind())], error.what());
}

bool has_object(const source::Bucket& bucket, const std::string& name) try {
  bucket.get_file(name, "probe");
  return true;
} catch (const Error& error) {
  if (error.kind() != ErrorKind::not_found) throw;
  return false;
}

std::string call(const source::Bucket& bucket, const std::string& verb, const std::string& name,
                 const std::string& file) {
  if (verb == "exists") return has_object(bucket, name) ? "yes" : "no";
  if (verb == "put") bucket.put(name, MappedFile(file).bytes());
  if (verb == "put-parts") bucket.put(name, MappedFile(file).bytes(), 5 << 20);
  if (verb == "get") bucket.get_file(name, file);
  if (verb == "remove") bucket.remove(name);
  if (verb != "list") return "done";
  std::string text;
  for (const auto& object : bucket.list(10'000)) text += fmt::format("{}:{};", object.name, object.size);
  return text;
}

void take_calls(const source::Bucket& bucket) {
  for (std::string verb, name, file; std::cin >> verb >> std::quoted(name) >> std::quoted(file);) {
    try {
      std::cout << call(bucket, verb, name, file) << std::endl;
    } catch (const Error& error) {
      std::cout << describe(error) << std::endl;
    }
  }
}

}  // namespace

int main(int count, char** words) {
  if (count < 3) return 2;
  spdlog::set_default_logger(spdlog::stderr_logger_mt("fetch_source"));
  std::signal(SIGINT, [](int) { interrupted = true; });
  const std::string what = words[1];
  const FetchOptions options{.cancel = &interrupted,
                             .max_bytes = count > 3 ? std::stoull(words[3]) : UINT64_MAX};
  try {
    if (what == "bucket") {
      take_calls(source::Bucket(words[2], options));
    } else if (what == "urls") {
      const source::AwsProfile profile;
      fmt::print("{} {}", profile.bucket_url(words[2], profile.region()), profile.sts_url());
    } else if (what == "adapter") {
      fmt::print("{}", fetch_adapter(words[2], options).string());
    } else {
      fmt::print(
          "{}",
          resolve_model(words[2], what == "text" ? ModelFiles::text : ModelFiles::all, options).string());
    }
  } catch (const Error& error) {
    fmt::print("{}", describe(error));
    return 1;
  }
}
