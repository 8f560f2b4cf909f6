#pragma once
// All that we use of XGrammar. It can't be interrupted or given a limit, so the server runs it only in
// processes of its own.

#include <memory>
#include <string>
#include <vector>

#include "kernels/step.h"

namespace troupe {

// All of these throw an Error for a grammar that is malformed, or a part of which XGrammar would ignore.
class Matcher {
 public:
  virtual ~Matcher() = default;
  virtual bool accept(kernels::TokenId token) = 0;
  virtual void take_back(int tokens) = 0;
  // The tokens that may follow. None would break a character.
  virtual const std::vector<kernels::MaskWord>& next_mask() = 0;
  virtual bool is_complete() const = 0;
};

class CompiledGrammar {
 public:
  virtual ~CompiledGrammar() = default;
  virtual std::unique_ptr<Matcher> start() const = 0;
};

// It must outlive what it makes. What it learns about a rule serves every later grammar with that rule.
class GrammarCompiler {
 public:
  virtual ~GrammarCompiler() = default;
  virtual std::unique_ptr<CompiledGrammar> compile(const std::string& structural_tag) = 0;
};

// `tokens` has each one's bytes. An empty one is never allowed.
std::unique_ptr<GrammarCompiler> make_grammar_compiler(std::vector<std::string> tokens);

}  // namespace troupe
