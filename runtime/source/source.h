#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace troupe {

struct FetchOptions {
  bool progress = true;                       // on stderr
  const std::atomic<bool>* cancel = nullptr;  // once true, the call throws Error(unavailable) within a second
  uint64_t max_bytes = UINT64_MAX;            // a source whose files add up to more is refused
};

enum class ModelFiles {
  text,  // configs, tokenizer and chat template
  all,   // the weights too
};

// Both calls block, and are safe from several threads and processes at once. They throw Error: not_found,
// forbidden (a token is missing or refused), invalid, or unavailable (no connection, and nothing cached).
// The folders lie in a cache and are not to be changed. Their files may be symbolic links into that cache.

// `model` is a folder, which is returned as it is, or a hub id: [hf://]org/repo[/subfolder][@revision].
std::filesystem::path resolve_model(const std::string& model, ModelFiles files,
                                    const FetchOptions& options = {});

// Whether `source` has a scheme, such as hf:// or s3://, as opposed to being a path.
bool is_remote_source(std::string_view source);

// Downloads hf://org/repo[/subfolder][@revision] or s3://bucket/prefix: the adapter's config, weights and
// text files, and nothing else. Where the folder has only checkpoint-N subfolders, the last one is returned.
std::filesystem::path fetch_adapter(const std::string& source, const FetchOptions& options = {});

}  // namespace troupe
