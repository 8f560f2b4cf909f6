#include "text_data.h"

namespace troupe::test {
namespace {

std::string as_windows_saves(std::string_view text) {
  std::string saved = "\uFEFF";
  for (const char byte : text) saved += byte == '\n' ? "\r\n" : std::string(1, byte);
  return saved;
}

}  // namespace

TEST_CASE("Files saved on Windows, in a folder with spaces and accents, give the same prompts and tokens") {
  TextFiles files = family_files(GENERATE("llama3", "qwen1", "llama2_model"));
  files["chat_template.jinja"] = text_data("templates/headers.jinja") + "{{ 'a line\nin a string' }}\n";
  files["special_tokens_map.json"] = R"({"bos_token": "<s>", "eos_token": "</s>"})";
  files["generation_config.json"] = "{\n  \"eos_token_id\": 7\n}\n";
  const TempFolder folder;
  for (const auto& [name, bytes] : files)
    folder.write("Zoë's 模型/" + name, name == "tokenizer.model" ? bytes : as_windows_saves(bytes));

  const ModelText clean(files);
  const ModelText saved(read_text_files(folder.path() / "Zoë's 模型"));
  const std::string prompt = clean.render_chat(kHello);
  CHECK(saved.render_chat(kHello) == prompt);
  CHECK(saved.encode(prompt) == clean.encode(prompt));
  CHECK(saved.eos_tokens() == clean.eos_tokens());
}

TEST_CASE("A template that is not text in UTF-8 is refused with the cause") {
  const auto [bytes, cause] = GENERATE(table<std::string, std::string>({
      {std::string("\xFF\xFEh\0i\0", 6), "UTF-8"},
      {"caf\xE9", "UTF-8"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "LFS"},
  }));
  CHECK_THROWS_WITH(llama_with({}).overlaid_with({{"chat_template.jinja", bytes}}), Contains(cause));
}

}  // namespace troupe::test
