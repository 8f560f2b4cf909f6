#include "runtime/text/pipeline_cache.h"

#include "runtime/common/error.h"
#include "runtime/common/files.h"
#include "runtime/text/text_config.h"

namespace troupe {
namespace {

// A tokenizer.model or qwen.tiktoken holds far more tokens in a byte than JSON does.
constexpr size_t kMaxCompactVocabularyBytes = 16 << 20;

std::shared_ptr<const tokenizer::Pipeline> read_pipeline(const std::string& name, const std::string& bytes,
                                                         bool legacy) {
  refuse_lfs_pointer(bytes, name);
  auto pipeline = std::make_shared<tokenizer::Pipeline>();
  reading_file(name, [&] {
    *pipeline = name == "tokenizer.json"    ? tokenizer::read_tokenizer_json(bytes)
                : name == "tokenizer.model" ? tokenizer::read_sentencepiece(bytes, legacy)
                                            : tokenizer::read_qwen_tiktoken(bytes);
  });
  return pipeline;
}

}  // namespace

const TextFiles::value_type* find_vocabulary_file(const TextFiles& files) {
  for (const char* name : {"tokenizer.json", "tokenizer.model", "qwen.tiktoken"}) {
    if (const auto file = files.find(name); file != files.end()) return &*file;
  }
  return nullptr;
}

std::shared_ptr<const tokenizer::Pipeline> PipelineCache::get(const std::string& name,
                                                              const std::string& bytes, bool legacy) {
  const size_t max_bytes = name == "tokenizer.json" ? kMaxTextFileBytes : kMaxCompactVocabularyBytes;
  if (bytes.size() > max_bytes) refuse("{} is longer than {} bytes", name, max_bytes);
  const Key key{name, sha256(bytes), name == "tokenizer.model" && legacy};
  if (auto known = find(key)) return known;

  auto pipeline = read_pipeline(name, bytes, legacy);
  const std::lock_guard lock(mutex_);
  std::erase_if(pipelines_, [](const auto& entry) { return entry.second.expired(); });
  pipelines_[key] = pipeline;
  return pipeline;
}

std::shared_ptr<const tokenizer::Pipeline> PipelineCache::find(const Key& key) {
  const std::lock_guard lock(mutex_);
  const auto found = pipelines_.find(key);
  return found == pipelines_.end() ? nullptr : found->second.lock();
}

}  // namespace troupe
