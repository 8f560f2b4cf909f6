#pragma once

#include <mutex>

#include "runtime/common/sha256.h"
#include "runtime/text/model_text.h"
#include "runtime/text/tokenizer/pipeline.h"

namespace troupe {

// tokenizer.json, else tokenizer.model, else qwen.tiktoken, else null.
const TextFiles::value_type* find_vocabulary_file(const TextFiles& files);

// Reads vocabulary files, each only once while it is in use. Trainers save the tokenizer again with each
// adapter, so many adapters bring the same large file.
class PipelineCache {
 public:
  std::shared_ptr<const tokenizer::Pipeline> get(const std::string& name, const std::string& bytes,
                                                 bool legacy);

 private:
  using Key = std::tuple<std::string, Sha256, bool>;
  std::shared_ptr<const tokenizer::Pipeline> find(const Key& key);

  std::mutex mutex_;
  std::map<Key, std::weak_ptr<const tokenizer::Pipeline>> pipelines_;
};

}  // namespace troupe
