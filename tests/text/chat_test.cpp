#include "runtime/common/error.h"
#include "runtime/text/jinja/template.h"
#include "text_data.h"

namespace troupe::test {

TEST_CASE("Chat templates give transformers' prompts") {
  const Json cases = parse_json(text_data("chats.json"), "chats.json");
  REQUIRE(cases.size() > 5);
  for (const Json& expected : cases) {
    const Json input = parse_json(expected.at("chat").get<std::string>(), "a chat");
    const Chat chat{.messages = input.at("messages").dump(),
                    .tools = input.contains("tools") ? input.at("tools").dump() : "",
                    .kwargs = input.value("kwargs", Json::object()).dump(),
                    .add_generation_prompt = input.value("add_generation_prompt", true),
                    .continue_final_message = input.value("continue_final_message", false)};
    for (const auto& entry : expected.at("prompts").items()) {
      CAPTURE(entry.key(), chat.messages);
      const ModelText text = llama_with({{"chat_template.jinja", text_data("templates/" + entry.key())}});
      if (entry.value().is_null()) {
        CHECK_THROWS_AS(text.render_chat(chat), Error);
      } else {
        CHECK(text.render_chat(chat) == entry.value().get<std::string>());
      }
    }
  }
}

TEST_CASE("Snippets render, or fail, as in Jinja") {
  const Json data = parse_json(text_data("snippets.json"), "snippets.json");
  const Json variables = parse_json(data.at("variables").get<std::string>(), "the variables");
  REQUIRE(data.at("results").size() > 50);
  for (const auto& entry : data.at("results").items()) {
    CAPTURE(entry.key());
    if (entry.value().is_null()) {
      CHECK_THROWS_AS(jinja::Template(entry.key()).render(variables), Error);
    } else {
      CHECK(jinja::Template(entry.key()).render(variables) == entry.value().get<std::string>());
    }
  }
}

TEST_CASE("A template's error gives its line and cause") {
  CHECK_THROWS_WITH(render("a\n{{ raise_exception('no system role') }}"), "line 2: no system role");
  CHECK_THROWS_WITH(render("\n\n{{ nobody.name }}"), "line 3: 'nobody' is undefined");
}

TEST_CASE("Named templates are chosen by whether there are tools") {
  const ModelText text = llama_with({{"tokenizer_config.json", R"({"chat_template": [
      {"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]})"}});
  CHECK(text.render_chat(kHello) == "plain");
  CHECK(text.render_chat({.messages = kHello.messages, .tools = "[{}]"}) == "tools");
}

TEST_CASE(
    "A base without a usable template serves plain prompts, and an adapter with a broken one is refused") {
  const TextFiles broken = {{"chat_template.jinja", "{% include 'x' %}"}};
  CHECK_FALSE(llama_with(broken).encode("a").empty());
  CHECK_THROWS_WITH(llama_with(broken).render_chat(kHello), Contains("include"));
  CHECK_THROWS_WITH(llama_with({}).render_chat(kHello), Contains("no chat template"));
  CHECK_THROWS_WITH(llama_with({}).overlaid_with(broken), Contains("include"));
}

TEST_CASE("Every config's EOS stops, and sampling defaults are read") {
  const ModelText text =
      llama_with({{"config.json", R"({"eos_token_id": 7, "text_config": {"eos_token_id": [8]}})"},
                  {"generation_config.json", "\uFEFF{\"eos_token_id\": [9, 7],\r\n\"top_k\": 20}"}});
  CHECK(text.eos_tokens() == Tokens{2, 7, 8, 9});
  CHECK(text.sampling_defaults().top_k == 20);
  CHECK_FALSE(text.sampling_defaults().temperature);
  CHECK_THROWS_WITH(llama_with({{"generation_config.json", R"({"top_p": "high"})"}}), Contains("top_p"));
  CHECK_THROWS_WITH(llama_with({{"generation_config.json", R"({"top_k": 1e300})"}}), Contains("top_k"));
}

TEST_CASE("An adapter's text files overlay the base's") {
  const ModelText base = llama_with({{"chat_template.jinja", "base {{ eos_token }}"},
                                     {"generation_config.json", R"({"top_k": 20, "top_p": 0.5})"}});
  const int32_t next_id = base.vocabulary_size();

  SECTION("a new end token") {
    const ModelText text = base.overlaid_with({{"tokenizer_config.json", R"({"eos_token": "<|im_end|>"})"},
                                               {"generation_config.json", R"({"top_k": 5})"}});
    CHECK(text.eos_tokens() == Tokens{2, next_id});
    CHECK(text.encode(text.render_chat(kHello)).back() == next_id);
    CHECK(text.is_special(next_id));
    CHECK(text.sampling_defaults().top_k == 5);
    CHECK(text.sampling_defaults().top_p == 0.5F);
    CHECK(base.eos_tokens() == Tokens{2});
    CHECK(base.encode("<|im_end|>", false).size() > 1);
  }
  SECTION("a template whose turns end with a token that no config calls EOS") {
    const ModelText text = base.overlaid_with(
        {{"chat_template.jinja", "{% for m in messages %}{{ m.content }}\n<|end|>{% endfor %}"}});
    CHECK(text.eos_tokens() == Tokens{2, base.encode("<|end|>", false).at(0)});
  }
  SECTION("the older files") {
    const ModelText text =
        base.overlaid_with({{"added_tokens.json", fmt::format(R"({{"<new>": {}}})", next_id + 3)},
                            {"special_tokens_map.json", R"({"eos_token": {"content": "<new>"}})"}});
    CHECK(text.eos_tokens() == Tokens{2, next_id + 3});
  }
  SECTION("its own tokenizer") {
    const ModelText text =
        base.overlaid_with({{"tokenizer.json", family_files("gemma").at("tokenizer.json")}});
    CHECK(text.encode("the fox") == ModelText(family_files("gemma")).encode("the fox"));
    CHECK(text.render_chat(kHello) == "base </s>");
  }
  SECTION("an equal tokenizer is shared") {
    CHECK(base.overlaid_with(family_files("llama3")).token_bytes(50).data() == base.token_bytes(50).data());
  }
}

TEST_CASE("Qwen 1's chat format stands for a template") {
  TextFiles files = family_files("qwen1");
  files["generation_config.json"] = R"({"chat_format": "chatml"})";
  const ModelText text(files);
  CHECK(text.render_chat(kHello).ends_with("<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n"));
  CHECK(text.eos_tokens() == text.encode("<|im_end|>"));
}

}  // namespace troupe::test
