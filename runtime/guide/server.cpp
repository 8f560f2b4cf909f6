#include "runtime/guide/server.h"

#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <fstream>
#include <map>

#include "runtime/common/error.h"
#include "runtime/grammar/answer_grammar.h"
#include "runtime/guide/answer_follower.h"
#include "runtime/guide/frames.h"
#include "runtime/guide/matcher.h"
#include "runtime/guide/processes.h"
#include "runtime/request/vocabulary.h"

namespace troupe {
namespace {

constexpr size_t kMaxBytesOfOneGrammar = size_t{512} << 20;
constexpr size_t kMaxBytesOfVocabulary = size_t{1} << 30;
constexpr int kMaxSecondsOfVocabulary = 30;

void limit_growth(size_t bytes) {
  rlimit memory{};
  getrlimit(RLIMIT_AS, &memory);
  memory.rlim_cur = std::min<rlim_t>(mapped_bytes(getpid()) + bytes, memory.rlim_max);
  setrlimit(RLIMIT_AS, &memory);
}

// Ends the process after so much processor time from now; 0: never.
void limit_time(int seconds) {
  const itimerval timer{.it_value = {seconds}};
  setitimer(ITIMER_PROF, &timer, nullptr);
}

// Every schema has the rules for white space and for strings, and theirs are the masks that take long.
void warm_up(GrammarCompiler& compiler, const std::vector<std::string>& tokens) {
  std::map<std::string, kernels::TokenId> letters;
  for (kernels::TokenId token = 0; token < std::ssize(tokens); ++token) {
    if (tokens[token].size() == 1) letters[tokens[token]] = token;
  }
  const std::string schema =
      R"({"prefixItems": [{"minLength": 1}, {"maxLength": 9}, {"type": "number"}, {"type": "object"}]})";
  const auto compiled = compiler.compile(grammar::answer_grammar({grammar::Content{.text = schema}}));
  const auto matcher = compiled->start();
  for (const char letter : std::string_view("[\n  \"a\\nb\", \"ab\", -12.25, {\"a\": 1}]")) {
    matcher->next_mask();
    const auto token = letters.find({letter});
    if (token == letters.end() || !matcher->accept(token->second)) return;
  }
}

class GrammarProcess {
 public:
  GrammarProcess(GrammarCompiler& compiler, const std::vector<std::string>& tokens)
      : compiler_(compiler), tokens_(tokens) {}

  [[noreturn]] void serve(int socket) {
    limit_growth(kMaxBytesOfOneGrammar);
    send_frame(socket, {.kind = Frame::Kind::hello, .number = static_cast<uint64_t>(getpid())});
    try {
      while (const std::optional<Frame> order = receive_frame(socket)) {
        if (order->kind == Frame::Kind::grammar) grammar_ = compiler_.compile(order->bytes);
        if (order->kind == Frame::Kind::forget) answers_.erase(order->answer);
        if (order->kind == Frame::Kind::advance) send_frame(socket, advance(*order));
      }
    } catch (const std::bad_alloc&) {
      answers_.clear();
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
    if (!answers_.contains(order.answer)) answers_.try_emplace(order.answer, grammar_->start(), tokens_);
    AnswerFollower& answer = answers_.at(order.answer);
    std::vector<kernels::TokenId> words(order.bytes.size() / sizeof(kernels::TokenId));
    std::memcpy(words.data(), order.bytes.data(), order.bytes.size());
    for (const kernels::TokenId token : std::span(words).subspan(1, order.number)) answer.accept(token);
    const std::span proposal = std::span(words).subspan(1 + order.number);
    std::vector<kernels::MaskWord> rows;
    const uint64_t drafted = answer.look_ahead({{proposal.begin(), proposal.end()}, words[0]}, rows);
    return {Frame::Kind::masks, order.answer, drafted,
            std::string(reinterpret_cast<const char*>(rows.data()), rows.size() * sizeof(rows[0]))};
  }

  GrammarCompiler& compiler_;
  const std::vector<std::string>& tokens_;
  std::unique_ptr<CompiledGrammar> grammar_;
  std::map<uint64_t, AnswerFollower> answers_;
};

}  // namespace

void serve_grammars() {
  // If memory runs out, these go before the worker does.
  std::ofstream("/proc/self/oom_score_adj") << 1000;
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);
  limit_growth(kMaxBytesOfVocabulary);
  limit_time(kMaxSecondsOfVocabulary);
  const std::optional<Frame> first = receive_frame(STDIN_FILENO);
  if (!first) _exit(0);
  const std::vector<std::string> tokens = unpack_tokens(first->bytes);
  const std::unique_ptr<GrammarCompiler> compiler = make_grammar_compiler(tokens);
  warm_up(*compiler, tokens);
  limit_time(0);

  std::map<uint64_t, pid_t> children;
  const pid_t self = getpid();
  int socket = -1;
  while (const std::optional<Frame> order = receive_frame(STDIN_FILENO, &socket)) {
    if (order->kind == Frame::Kind::kill) {
      // Only now is it reaped, so the worker never signals an id that has been given to another.
      const auto child = children.extract(order->number);
      if (child && child.mapped() > 0 && kill(child.mapped(), SIGKILL) == 0)
        waitpid(child.mapped(), nullptr, 0);
    } else if ((children[order->number] = fork()) == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      if (getppid() != self) _exit(0);
      close(STDIN_FILENO);
      GrammarProcess(*compiler, tokens).serve(socket);
    } else {
      close(socket);
    }
  }
  _exit(0);
}

}  // namespace troupe
