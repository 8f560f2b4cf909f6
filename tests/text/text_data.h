#pragma once

#include <catch2/catch.hpp>

#include "runtime/common/files.h"
#include "runtime/common/json.h"
#include "runtime/text/jinja/template.h"
#include "runtime/text/model_text.h"
#include "tests/support/files.h"

namespace troupe::test {

using Tokens = std::vector<int32_t>;
using Catch::Contains;

inline const Chat kHello{.messages = R"([{"role": "user", "content": "hello"}])"};

inline std::string text_data(const std::string& name) {
  return read_file(source_path("tests/data/text") / name, kMaxTextFileBytes);
}

inline TextFiles family_files(const std::string& family) {
  return read_text_files(source_path("tests/data/text/tokenizers") / family);
}

// The family's files, with `patch` merged into its tokenizer.json.
inline TextFiles patched_files(const std::string& family, const std::string& patch) {
  TextFiles files = family_files(family);
  SortedJson tokenizer = parse_sorted_json(files["tokenizer.json"], family);
  tokenizer.merge_patch(parse_sorted_json(patch, "the patch"));
  files["tokenizer.json"] = tokenizer.dump();
  return files;
}

inline ModelText llama_with(TextFiles files) {
  files.merge(family_files("llama3"));
  return ModelText(std::move(files));
}

inline std::string render(const std::string& source) {
  return jinja::Template(source).render(Json::object());
}

inline std::string repeated(const std::string& text, size_t times) {
  std::string all;
  while (times-- > 0) all += text;
  return all;
}

}  // namespace troupe::test
