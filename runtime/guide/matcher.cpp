#include "runtime/guide/matcher.h"

#include <xgrammar/xgrammar.h>

#include "runtime/common/error.h"
#include "runtime/text/unicode/unicode.h"

namespace xgrammar {

[[noreturn]] void LogFatalImpl(const std::string&, int, const std::string& message) {
  throw std::runtime_error(message);
}

// XGrammar only warns of what it ignores. It logs from a destructor, so the warning is kept and thrown later.
thread_local std::string first_warning;
void LogMessageImpl(const std::string&, int, int level, const std::string& message) {
  constexpr int kWarning = 2;
  if (level == kWarning && first_warning.empty()) first_warning = message;
}

}  // namespace xgrammar

namespace troupe {
namespace {

using kernels::MaskWord;
using kernels::TokenId;

template <class Work>
auto refusing(Work work) try {
  xgrammar::first_warning.clear();
  auto result = work();
  if (!xgrammar::first_warning.empty()) throw std::runtime_error(xgrammar::first_warning);
  return result;
} catch (const std::runtime_error& error) {
  std::string cause = std::string(error.what()).substr(0, 1000);
  refuse("the grammar: {}", unicode::trim_end(unicode::take_finished(cause), unicode::is_space));
}

struct TokenBytes {
  std::vector<std::string> all;
  std::vector<TokenId> broken;  // those that are not whole characters
};

class XMatcher final : public Matcher {
 public:
  XMatcher(const xgrammar::CompiledGrammar& grammar, const TokenBytes& tokens)
      : matcher_(grammar), tokens_(tokens), mask_(kernels::mask_words(std::ssize(tokens.all))) {}

  bool accept(TokenId token) override {
    if (token < 0 || token >= std::ssize(tokens_.all) || !matcher_.AcceptToken(token)) return false;
    earlier_unfinished_.push_back(unfinished_);
    unicode::take_finished(unfinished_ += tokens_.all[token]);
    return true;
  }

  void take_back(int tokens) override {
    if (tokens == 0) return;
    matcher_.Rollback(tokens);
    unfinished_ = earlier_unfinished_.at(earlier_unfinished_.size() - tokens);
    earlier_unfinished_.resize(earlier_unfinished_.size() - tokens);
  }

  const std::vector<MaskWord>& next_mask() override {
    int64_t words = std::ssize(mask_);
    DLTensor tensor{mask_.data(), {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &words, nullptr, 0};
    refusing([&] { return matcher_.FillNextTokenBitmask(&tensor); });
    // XGrammar lets overlong UTF-8 and surrogates pass. Those would be decoded as other characters than it
    // matched.
    for (const TokenId token : tokens_.broken) {
      MaskWord& word = mask_[token / 32];
      if ((word >> token % 32 & 1) != 0 && breaks_a_character(token)) word &= ~(1U << token % 32);
    }
    return mask_;
  }

  bool is_complete() const override { return unfinished_.empty() && matcher_.IsCompleted(); }

 private:
  bool breaks_a_character(TokenId token) const {
    const std::string bytes = unfinished_ + tokens_.all[token];
    std::string rest = bytes;
    const std::string text = unicode::take_finished(rest);
    return text + rest != bytes;
  }

  xgrammar::GrammarMatcher matcher_;
  const TokenBytes& tokens_;
  std::vector<MaskWord> mask_;
  std::string unfinished_;
  std::vector<std::string> earlier_unfinished_;  // before each token
};

class XCompiled final : public CompiledGrammar {
 public:
  XCompiled(xgrammar::CompiledGrammar grammar, const TokenBytes& tokens)
      : grammar_(std::move(grammar)), tokens_(tokens) {}

  std::unique_ptr<Matcher> start() const override {
    return refusing([&] { return std::make_unique<XMatcher>(grammar_, tokens_); });
  }

 private:
  xgrammar::CompiledGrammar grammar_;
  const TokenBytes& tokens_;
};

class XCompiler final : public GrammarCompiler {
 public:
  // It gets no stop tokens, since each request has its own. Masks are worked out when they are first needed,
  // and it shares them between grammars only if its cache has no limit.
  explicit XCompiler(std::vector<std::string> tokens)
      : tokens_{std::move(tokens)},
        compiler_(xgrammar::TokenizerInfo(tokens_.all, xgrammar::VocabType::RAW, std::nullopt,
                                          std::vector<int32_t>()),
                  /*max_threads=*/1, /*cache_enabled=*/true, /*max_memory_bytes=*/-1,
                  /*enable_dynamic_compilation=*/true) {
    for (TokenId token = 0; token < std::ssize(tokens_.all); ++token) {
      if (!unicode::is_valid(tokens_.all[token])) tokens_.broken.push_back(token);
    }
  }

  std::unique_ptr<CompiledGrammar> compile(const std::string& structural_tag) override {
    return refusing(
        [&] { return std::make_unique<XCompiled>(compiler_.CompileStructuralTag(structural_tag), tokens_); });
  }

 private:
  TokenBytes tokens_;
  xgrammar::GrammarCompiler compiler_;
};

}  // namespace

std::unique_ptr<GrammarCompiler> make_grammar_compiler(std::vector<std::string> tokens) {
  return std::make_unique<XCompiler>(std::move(tokens));
}

}  // namespace troupe
