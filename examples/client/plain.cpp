// Streams the base model's answer with the blocking form, then asks every adapter at once with callbacks.
//
//   plain nodes.yaml PROMPT

#include <troupe/client.h>

#include <iostream>
#include <latch>

using namespace troupe::client;

namespace {

Request ask(const std::string& model, const std::string& prompt) {
  return {.model = {model}, .prompt = {.text = prompt}, .sampling = {.temperature = 0}, .max_tokens = 32};
}

void stream_from_base(const Client& client, const std::string& prompt) {
  std::cout << "base: ";
  for (Stream stream = client.stream(ask("", prompt)); const auto update = stream.next();) {
    for (const Token& token : update->tokens) std::cout << token.delta << std::flush;
  }
  std::cout << '\n';
}

void ask_every_adapter(const Client& client, const std::string& prompt) {
  const std::vector<Adapter> adapters = client.list_adapters().adapters;
  std::latch answered(std::ssize(adapters));
  for (const Adapter& adapter : adapters) {
    client.generate(ask(adapter.name, prompt), [&, text = std::string()](const Update& update) mutable {
      for (const Token& token : update.tokens) text += token.delta;
      if (!update.last) return;
      std::cout << adapter.name << ": " << (update.failure ? update.failure->message : text) << '\n';
      answered.count_down();
    });
  }
  answered.wait();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: plain nodes.yaml PROMPT\n";
    return 2;
  }
  try {
    const Client client(argv[1]);
    stream_from_base(client, argv[2]);
    ask_every_adapter(client, argv[2]);
  } catch (const Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
