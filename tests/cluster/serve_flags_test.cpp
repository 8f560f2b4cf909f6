#include "cluster/config/serve_flags.h"

#include <catch2/catch.hpp>

#include "tests/support/files.h"

namespace troupe {
namespace {

using Sources = std::map<std::string, std::string>;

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
