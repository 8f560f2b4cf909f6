#include "runtime/guide/server.h"

#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <fstream>
#include <map>

#include "runtime/common/error.h"
#include "runtime/grammar/answer_grammar.h"
#include "runtime/guide/frames.h"
#include "runtime/guide/matcher.h"
#include "runtime/guide/processes.h"
#include "runtime/request/vocabulary.h"

namespace troupe {
namespace {

constexpr size_t kMaxBytesOfOneGrammar = size_t{512} << 20;

// Every schema has the rules for white space and for strings, and theirs are the masks that take long.
void warm_up(GrammarCompiler& compiler, const std::vector<std::string>& tokens) {
  std::map<std::string, kernels::TokenId> letters;
  for (kernels::TokenId token = 0; token < std::ssize(tokens); ++token) {
    if (tokens[token].size() == 1) letters[tokens[token]] = token;
  }
  const auto compiled = compiler.compile(grammar::answer_grammar({grammar::Content{
      .text = R"({"items": {"anyOf": [{"type": "string", "minLength": 1}, {"type": "number"}]}})"}}));
  const auto matcher = compiled->start();
  for (const char letter : std::string_view("[\n  \"a\\nb\", -12.25]")) {
    matcher->next_mask();
    const auto token = letters.find({letter});
    if (token == letters.end() || !matcher->accept(token->second)) return;
  }
}

class GrammarProcess {
 public:
  explicit GrammarProcess(GrammarCompiler& compiler) : compiler_(compiler) {}

  [[noreturn]] void serve(int socket) {
    const size_t most = mapped_bytes(getpid()) + kMaxBytesOfOneGrammar;
    const rlimit memory{most, most}, no_core{};
    setrlimit(RLIMIT_AS, &memory);
    setrlimit(RLIMIT_CORE, &no_core);
    send_frame(socket, {.kind = Frame::Kind::hello, .number = static_cast<uint64_t>(getpid())});
    try {
      while (const std::optional<Frame> order = receive_frame(socket)) {
        if (order->kind == Frame::Kind::grammar) grammar_ = compiler_.compile(order->bytes);
        if (order->kind == Frame::Kind::forget) matchers_.erase(order->answer);
        if (order->kind == Frame::Kind::advance) send_frame(socket, advance(*order));
      }
    } catch (const std::bad_alloc&) {
      matchers_.clear();
      send_frame(socket, {.kind = Frame::Kind::refusal,
                          .bytes = fmt::format("the grammar takes over {} MiB of memory",
                                               kMaxBytesOfOneGrammar >> 20)});
    } catch (const std::exception& error) {
      send_frame(socket, {.kind = Frame::Kind::refusal, .bytes = error.what()});
    }
    // Leaving with orders unread could reset the connection before the refusal is read.
    while (receive_frame(socket)) continue;
    _exit(0);
  }

 private:
  Frame advance(const Frame& order) {
    std::unique_ptr<Matcher>& matcher = matchers_[order.answer];
    if (!matcher) matcher = grammar_->start();
    for (size_t at = 0; at < order.bytes.size(); at += sizeof(kernels::TokenId)) {
      kernels::TokenId token = 0;
      std::memcpy(&token, &order.bytes[at], sizeof token);
      if (!matcher->accept(token))
        refuse("the grammar has no place for token {}, which it had allowed", token);
    }
    const std::vector<kernels::MaskWord>& mask = matcher->next_mask();
    return {matcher->is_complete() ? Frame::Kind::last_mask : Frame::Kind::mask, order.answer, 0,
            std::string(reinterpret_cast<const char*>(mask.data()), mask.size() * sizeof(mask[0]))};
  }

  GrammarCompiler& compiler_;
  std::unique_ptr<CompiledGrammar> grammar_;
  std::map<uint64_t, std::unique_ptr<Matcher>> matchers_;
};

}  // namespace

void serve_grammars() {
  const std::optional<Frame> first = receive_frame(STDIN_FILENO);
  if (!first) _exit(0);
  const std::vector<std::string> tokens = unpack_tokens(first->bytes);
  const std::unique_ptr<GrammarCompiler> compiler = make_grammar_compiler(tokens);
  warm_up(*compiler, tokens);
  // If memory runs out, these go before the worker does.
  std::ofstream("/proc/self/oom_score_adj") << 1000;

  const pid_t self = getpid();
  int socket = -1;
  while (const std::optional<Frame> order = receive_frame(STDIN_FILENO, &socket)) {
    if (order->kind == Frame::Kind::kill) {
      // Only now is it reaped, so the worker never signals an id that has been given to another.
      kill(static_cast<pid_t>(order->number), SIGKILL);
      waitpid(static_cast<pid_t>(order->number), nullptr, 0);
    } else if (fork() == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      if (getppid() != self) _exit(0);
      close(STDIN_FILENO);
      GrammarProcess(*compiler).serve(socket);
    } else {
      close(socket);
    }
  }
  _exit(0);
}

}  // namespace troupe
