// fetch_source model|text|adapter SOURCE [MAX_BYTES] prints the local folder, or an error and its kind.
// SIGINT cancels it.

#include <csignal>

#include "runtime/common/error.h"
#include "runtime/source/source.h"

namespace {

std::atomic<bool> interrupted;
constexpr const char* kKinds[] = {"invalid",    "not_found",   "conflict", "forbidden",
                                  "overloaded", "unavailable", "internal"};

}  // namespace

int main(int count, char** words) {
  using namespace troupe;
  if (count < 3) return 2;
  std::signal(SIGINT, [](int) { interrupted = true; });
  const std::string what = words[1];
  const FetchOptions options{.cancel = &interrupted,
                             .max_bytes = count > 3 ? std::stoull(words[3]) : UINT64_MAX};
  try {
    const auto folder =
        what == "adapter"
            ? fetch_adapter(words[2], options)
            : resolve_model(words[2], what == "text" ? ModelFiles::text : ModelFiles::all, options);
    fmt::print("{}", folder.string());
  } catch (const Error& error) {
    fmt::print("{}: {}", kKinds[static_cast<int>(error.kind())], error.what());
    return 1;
  }
}
