#include "cluster/command/commands.h"
#include "runtime/common/error.h"
#include "runtime/common/json.h"

namespace troupe {
namespace {

constexpr int kDefaultMaxTokens = 256;

struct GenerateArguments {
  std::string file;
  std::string prompt;
  std::string system;
  std::vector<std::string> adapters;
  bool base = false;
  bool raw = false;
  client::Request request{.sampling = {.temperature = 0}};
};

client::Chat chat_of(const GenerateArguments& arguments) {
  Json messages = Json::array();
  if (!arguments.system.empty()) messages.push_back({{"role", "system"}, {"content", arguments.system}});
  messages.push_back({{"role", "user"}, {"content", arguments.prompt}});
  return {messages.dump(-1, ' ', false, Json::error_handler_t::replace)};
}

client::Request request_for(const client::Client& client, const GenerateArguments& arguments,
                            const std::string& model) {
  client::Request request = arguments.request;
  request.model.name = model;
  if (!arguments.raw && client.model_info(request.model).has_chat_template) {
    request.prompt.chat = chat_of(arguments);
  } else if (arguments.system.empty()) {
    request.prompt.text = arguments.prompt;
  } else {
    refuse("--system needs a chat template, and doesn't go with --raw");
  }
  if (!request.max_tokens) {
    const client::Tokenized prompt = client.tokenize(request.model, request.prompt);
    if (std::ssize(prompt.token_ids) + kDefaultMaxTokens <= prompt.max_context)
      request.max_tokens = kDefaultMaxTokens;
  }
  return request;
}

void run_generate(const GenerateArguments& arguments) {
  const client::Client client = connect_to_cluster(arguments.file);
  std::vector<std::string> models = arguments.adapters;
  if (arguments.base || models.empty()) models.insert(models.begin(), "");

  // All are prepared before any is sent, so that they share their steps.
  std::vector<client::Request> requests;
  requests.reserve(models.size());
  for (const std::string& model : models) requests.push_back(request_for(client, arguments, model));
  std::vector<client::Stream> streams;
  streams.reserve(requests.size());
  for (const client::Request& request : requests) streams.push_back(client.stream(request));

  for (size_t i = 0; i < streams.size(); ++i) {
    if (streams.size() > 1) fmt::print("{}[{}]\n", i ? "\n" : "", models[i].empty() ? "base" : models[i]);
    while (const auto update = streams[i].next()) {
      for (const client::Token& token : update->tokens) fmt::print("{}", token.delta);
      if (std::fflush(stdout) != 0) fail(ErrorKind::unavailable, "cannot write the output");
    }
    fmt::print("\n");
  }
}

}  // namespace

void add_generate_command(const Command& program) {
  const Command command = program.subcommand("generate", "Stream an answer to a prompt");
  auto& arguments = command.runs(run_generate);
  client::Request& request = arguments.request;
  take_cluster(command, arguments.file);
  command.option("prompt", "A user's message, if the model has a chat template", arguments.prompt).required();
  command.option("--adapter,-a", "Who answers; give it again for several answers at once",
                 arguments.adapters);
  command.flag("--base", "The base model answers too", arguments.base);
  command.flag("--raw", "Continue the prompt as it is, without the chat template", arguments.raw);
  command.option("--system", "A system message", arguments.system);
  command.option("--max-tokens", "Default: 256",
                 [&](const std::string& text) { request.max_tokens = parse_integer(text, 1, INT32_MAX); });
  command.option("--temperature", "Default: 0, the most likely token",
                 number_into(request.sampling.temperature, 0, 100));
  command.option("--top-p", "Default: 1", number_into(request.sampling.top_p, 0, 1));
  command.option("--top-k", "Default: 0, all tokens", number_into(request.sampling.top_k, 0, INT32_MAX));
  command.option("--seed", "Default: a random one",
                 [&](const std::string& text) { request.sampling.seed = parse_integer(text, 0, INT64_MAX); });
  command.option("--stop", "Text that ends the answer; may be given again", request.stop);
}

}  // namespace troupe
