#include "cluster/config/serve_flags.h"

#include <catch2/catch.hpp>

#include "cluster/config/serve_line.h"
#include "tests/support/files.h"

namespace troupe {
namespace {

using Sources = std::map<std::string, std::string>;

ServeSetup setup_of_line(const std::string& line) {
  return read_serve_flags(read_serve_line(split_list(line, " ")));
}

TEST_CASE("each flag has one entry, and the help lists it") {
  const std::vector<std::string> help = split_list(serve_help(), " \n");
  for (const ServeFlag& flag : serve_flags()) {
    for (const std::string& name : flag.names) {
      CAPTURE(name);
      CHECK(find_serve_flag(name) == &flag);
      CHECK(std::ranges::count(help, name) > 0);
    }
  }
}

TEST_CASE("a flag that sets nothing gives a note, or a refusal that says what to do") {
  for (const ServeFlag& flag : serve_flags()) {
    const std::string& name = flag.names[0];
    const bool is_switch = flag.takes == ServeFlag::Takes::nothing;
    const std::string line = "m " + name + (is_switch ? "" : " 7");
    CAPTURE(line);
    if (flag.fate == ServeFlag::Fate::unneeded)
      CHECK(setup_of_line(line).notes == std::vector{name + " is not needed: " + flag.help});
    if (flag.fate != ServeFlag::Fate::refused) continue;
    CHECK_THROWS_WITH(setup_of_line(line),
                      Catch::StartsWith(name + ": not supported") && Catch::EndsWith(flag.help));
    for (const std::string& value : flag.harmless)
      CHECK_NOTHROW(read_serve_flags({{"--model", "m"}, {name, value}}));
    if (is_switch) CHECK_NOTHROW(setup_of_line("m " + name + "=False"));
  }
}

TEST_CASE("a line is split as the other servers' parsers do") {
  const auto context = [](const std::string& flags) {
    return setup_of_line("m " + flags).config.shared.max_context;
  };
  CHECK(context("--max-model-len 32k") == 32000);
  CHECK(context("--max_model_len=32K") == 32768);
  CHECK(context("--max-model-l 25.6k") == 25600);
  CHECK(context("--max-model-len 9 --max-model-len -1") == 0);
  CHECK(context("--max-model-len auto") == 0);
  CHECK(
      context(
          "-O3 -cc.mode=3 --compilation-config.mode 3 --no-enable-log-requests --hf-token --session-len 5") ==
      5);

  const ClusterConfig config =
      setup_of_line(
          "-tp 2 -p9000 --device cuda --no-enable-prefix-caching --log-level CRITICAL "
          "--default-chat-template-kwargs.enable_thinking false --default_chat_template_kwargs.tone dry "
          "--cpu-offload-gb 0.0 --tokenizer m --served-model-name a b m")
          .config;
  CHECK(config.shared.model == "m");
  CHECK(config.shared.name == "a");
  CHECK(config.front.other_names == std::vector<std::string>{"b"});
  CHECK(config.nodes[0].http->port == 9000);
  CHECK(config.nodes[0].devices == std::vector<std::string>{"cuda:0", "cuda:1"});
  CHECK(!config.shared.prefix_cache);
  CHECK(config.shared.log_level == "error");
  CHECK(config.front.chat_template_kwargs == R"({"enable_thinking":false,"tone":"dry"})");

  CHECK_THROWS_WITH(setup_of_line("m --max-modle-len 5"), Catch::Contains("nearest is --max-model-len"));
  CHECK_THROWS_WITH(setup_of_line("m --port --enable-lora"), "--port: a value is needed");
  CHECK_THROWS_WITH(setup_of_line("m --tokenizer other"), Catch::StartsWith("--tokenizer: "));
  CHECK_THROWS_WITH(setup_of_line("m n"), Catch::Contains("one model"));
}

TEST_CASE("a --config file gives the flags that the line doesn't") {
  const test::TempFolder folder;
  const std::string file =
      folder.write("config.yaml",
                   "\xEF\xBB\xBFmodel: acme/tiny\r\nrevision: 1.10\r\nport: 1234\r\n"
                   "max_model_len: 1K\r\nenable-prefix-caching: False\r\nroot-path: ''\r\n"
                   "served-model-name: [a, b]\r\ndefault-chat-template-kwargs: {depth: 2, id: '2'}\r\n"
                   "lora-modules:\r\n- x=/x\r\n- {name: y, path: /y}\r\n");
  const ClusterConfig config = setup_of_line("--port 9 --config " + file).config;
  CHECK(config.shared.model == "acme/tiny@1.10");
  CHECK(config.nodes[0].http->port == 9);
  CHECK(config.shared.max_context == 1024);
  CHECK(!config.shared.prefix_cache);
  CHECK(config.front.other_names == std::vector<std::string>{"b"});
  CHECK(config.front.chat_template_kwargs == R"({"depth":2,"id":"2"})");
  CHECK(config.adapters == Sources{{"x", "/x"}, {"y", "/y"}});
  CHECK(setup_of_line("acme/other --lora-modules z=/z --config " + file).config.adapters ==
        Sources{{"z", "/z"}});

  folder.write("config.yaml", "model: m\ncolour: red\n");
  CHECK_THROWS_WITH(setup_of_line("--config " + file), Catch::Contains("config.yaml:2: colour"));
}

TEST_CASE("each server's way to name adapters is understood") {
  const ServeSetup setup = read_serve_flags({{"--model-id", "acme/tiny"},
                                             {"--revision", "v2"},
                                             {"--lora-modules", "a=/tunes/a=1"},
                                             {"--lora-modules", R"({"name": "b", "path": "acme/b"})"},
                                             {"--adapters", "/other/c"},
                                             {"--max-lora-rank", "64"},
                                             {"--session-len", "512"}});
  const ClusterConfig& config = setup.config;
  CHECK(config.shared.model == "acme/tiny@v2");
  CHECK(config.shared.name == "acme/tiny");
  CHECK(config.shared.max_context == 512);
  CHECK(config.adapters == Sources{{"a", "/tunes/a=1"}, {"b", "hf://acme/b"}, {"default", "/other/c"}});
  CHECK(config.adapter_dirs == std::vector<std::filesystem::path>{config.folder, "/tunes", "/other"});
  CHECK_THAT(setup.notes.at(0), Catch::StartsWith("--max-lora-rank is not needed"));
}

TEST_CASE("a flag that can't be honoured is refused by name") {
  const auto flag = GENERATE(values<GivenFlag>({{"--dtype", "float32"},
                                                {"--adapter-id", "acme/a"},
                                                {"--lora-modules", "no-name"},
                                                {"--lora-modules", R"({"name": 1})"},
                                                {"--server-port", "65536"},
                                                {"--gpu-memory-utilization", "90"}}));
  CHECK_THROWS_WITH(read_serve_flags({{"--model", "m"}, flag}), Catch::StartsWith(flag.name + ": "));
}

TEST_CASE("a Triton repository gives the flags that the command line doesn't") {
  const test::TempFolder repository;
  repository.write("vllm_model/2/model.json", R"({"model": "acme/old"})");
  repository.write(
      "vllm_model/10/model.json",
      R"({"Model": "acme/tiny", "enable_lora": "true", "max_model_len": 64, "max_num_seqs": 4})");
  repository.write("vllm_model/10/multi_lora.json",
                   "\xEF\xBB\xBF{\r\n\t\"doll\" : \"/weights/doll\",\r\n\t\"sheep\" : \"sheep\"\r\n}\r\n");
  const auto sheep = repository.write("vllm_model/10/sheep/adapter_config.json", "{}").parent_path();

  const ClusterConfig config =
      read_serve_flags({{"--max-num-seqs", "8"}, {"--model-repository", repository.path()}}).config;
  CHECK(config.shared.model == "acme/tiny");
  CHECK(config.shared.name == "vllm_model");
  CHECK(config.shared.max_context == 64);
  CHECK(config.shared.max_running == 8);
  CHECK(config.adapters == Sources{{"doll", "/weights/doll"}, {"sheep", sheep}});

  repository.write("other/1/model.json", R"({"model": "m", "speculative_model": "n"})");
  CHECK_THROWS_WITH(read_serve_flags({{"--model", repository.path()}}), Catch::Contains("several models"));
  CHECK_THROWS_WITH(read_serve_flags({{"--model", repository.path() / "other"}}),
                    Catch::Contains("--speculative-model") && Catch::Contains("not supported"));
}

}  // namespace
}  // namespace troupe
