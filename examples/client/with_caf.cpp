// A typed actor of the program's own receives the tokens of several requests.
//
//   with_caf nodes.yaml PROMPT MODEL...

#include <troupe/caf.h>

#include <caf/actor_system.hpp>
#include <caf/actor_system_config.hpp>
#include <caf/typed_event_based_actor.hpp>
#include <iostream>
#include <map>

using namespace troupe::client;

namespace {

class Printer : public UpdateReceiver::base {
 public:
  Printer(caf::actor_config& config, int requests) : UpdateReceiver::base(config), open_(requests) {}

  behavior_type make_behavior() override {
    return {[this](const std::string& id, const Update& update) {
      for (const Token& token : update.tokens) answers_[id] += token.delta;
      if (!update.last) return;
      std::cout << id << ": " << (update.failure ? update.failure->message : answers_[id]) << '\n';
      if (--open_ == 0) quit();
    }};
  }

 private:
  int open_;
  std::map<std::string, std::string> answers_;
};

}  // namespace

int main(int argc, char** argv) {
  if (argc < 4) {
    std::cerr << "usage: with_caf nodes.yaml PROMPT MODEL...\n";
    return 2;
  }
  caf::actor_system_config config;
  caf::actor_system system(config);
  try {
    const Client client(argv[1]);
    const UpdateReceiver printer = system.spawn<Printer>(argc - 3);
    for (int i = 3; i < argc; ++i) {
      const Request request{.model = {argv[i]},
                            .prompt = {.text = argv[2]},
                            .sampling = {.temperature = 0},
                            .max_tokens = 32,
                            .id = argv[i]};
      generate(client, request, printer);
    }
    system.await_all_actors_done();
  } catch (const Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
