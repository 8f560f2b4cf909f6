#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace troupe {

struct FetchOptions {
  bool progress = true;                       // on stderr
  const std::atomic<bool>* cancel = nullptr;  // once true, the call throws Error(unavailable) within a second
  uint64_t max_bytes = UINT64_MAX;            // a source whose files add up to more is refused
  int attempts = 5;                           // at each request, after a broken connection, a 429 or a 5xx
  std::chrono::seconds max_wait{600};         // a server that asks for a longer pause is unavailable
  std::function<bool(const std::string&)> admits;  // if set, which of readings_of() may be fetched
};

enum class ModelFiles {
  text,  // configs, tokenizer and chat template
  all,   // the weights too
};

// Both calls block, and are safe from several threads and processes at once. They throw Error: not_found,
// forbidden (a token is missing or refused), invalid, or unavailable (no connection, and nothing cached).
// The folders lie in a cache and are not to be changed. Their files may be symbolic links into that cache.

// `model` is a local folder, which is returned as it is, or a remote source, where hf:// may be left out.
// While this process lives, the folder is not pruned from its cache.
std::filesystem::path resolve_model(const std::string& model, ModelFiles files,
                                    const FetchOptions& options = {});

// Whether `source` has a scheme, such as hf:// or s3://, as opposed to being a path.
bool is_remote_source(std::string_view source);

// What a remote source may mean, the likelier first, as hf://org/repo[/subfolder][@revision] or s3://...
std::vector<std::string> readings_of(const std::string& source);

// Downloads hf://org/repo[/subfolder][@revision] or s3://bucket/prefix: the adapter's config, weights and
// text files, and nothing else. Where the folder has only checkpoint-N subfolders, the last one is returned.
std::filesystem::path fetch_adapter(const std::string& source, const FetchOptions& options = {});

}  // namespace troupe
