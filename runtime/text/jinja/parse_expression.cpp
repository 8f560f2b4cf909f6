#include <algorithm>
#include <charconv>

#include "runtime/common/error.h"
#include "runtime/text/jinja/syntax.h"

namespace troupe::jinja {
namespace {

using Form = Expression::Kind;

// A long chain of operators makes a deep tree, though the parser doesn't recurse for it.
constexpr int kMaxHeight = 300;

// From the loosest binding to the tightest.
const std::vector<std::vector<std::string_view>> kArithmeticLevels = {
    {"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}};

Expression literal(Value value) { return {Form::literal, std::move(value)}; }

class ExpressionParser {
 public:
  explicit ExpressionParser(TokenStream& tokens) : tokens_(tokens) {}

  Expression expression(bool with_conditional = true) {
    const TokenStream::Level level(tokens_);
    Expression result = disjunction();
    while (with_conditional && tokens_.accept("if")) {
      Expression condition = disjunction();
      Expression otherwise = tokens_.accept("else") ? expression() : literal({});
      result = node(Form::conditional, {}, std::move(condition), std::move(result), std::move(otherwise));
    }
    return result;
  }

  Expression tuple(bool with_conditional = true) {
    Expression first = expression(with_conditional);
    if (!tokens_.at(",")) return first;
    Expression result = node(Form::tuple, {}, std::move(first));
    while (tokens_.accept(",") && !tokens_.at(")") && !next_is(Token::Kind::tag_end)) {
      attach(result, expression(with_conditional));
    }
    return result;
  }

  Expression filter(Expression subject) {
    Expression result = node(Form::filter, name(), std::move(subject));
    if (tokens_.accept("(")) arguments(result);
    return result;
  }

 private:
  bool next_is(Token::Kind kind) const { return tokens_.peek().kind == kind; }
  const std::string& name() { return tokens_.take(Token::Kind::name, "a name"); }

  std::string_view accept_any(const std::vector<std::string_view>& words) {
    const auto found =
        std::ranges::find_if(words, [&](std::string_view word) { return tokens_.accept(word); });
    return found == words.end() ? "" : *found;
  }

  void attach(Expression& parent, Expression operand) {
    parent.height = std::max(parent.height, operand.height + 1);
    if (parent.height > kMaxHeight)
      refuse("line {}: over {} operations in a row", tokens_.peek().line, kMaxHeight);
    parent.operands.push_back(std::move(operand));
  }

  template <class... Operands>
  Expression node(Form form, Value value, Operands... operands) {
    Expression result{form, std::move(value)};
    (attach(result, std::move(operands)), ...);
    return result;
  }

  // Reads members between commas, up to and including `closer`.
  void members(std::string_view closer, const std::function<void()>& read_member) {
    while (!tokens_.accept(closer)) {
      read_member();
      if (!tokens_.accept(",")) return tokens_.expect(closer);
    }
  }

  void arguments(Expression& call) {
    members(")", [&] {
      if (const std::string_view stars = accept_any({"*", "**"}); !stars.empty()) {
        call.names.emplace_back(stars);
      } else if (tokens_.at("=", 1) || !call.names.empty()) {
        call.names.push_back(name());
        tokens_.expect("=");
      }
      attach(call, expression());
    });
  }

  Expression disjunction() {
    Expression result = conjunction();
    while (tokens_.accept("or")) result = node(Form::disjunction, {}, std::move(result), conjunction());
    return result;
  }

  Expression conjunction() {
    Expression result = negation();
    while (tokens_.accept("and")) result = node(Form::conjunction, {}, std::move(result), negation());
    return result;
  }

  Expression negation() {
    if (!tokens_.accept("not")) return comparison();
    const TokenStream::Level level(tokens_);
    return node(Form::negation, {}, negation());
  }

  Expression comparison() {
    Expression result = node(Form::comparison, {}, binary(0));
    while (true) {
      const bool negated = tokens_.at("in", 1) && tokens_.accept("not");
      const std::string_view operation = accept_any({"==", "!=", "<", "<=", ">", ">=", "in"});
      if (operation.empty()) break;
      result.names.emplace_back(negated ? "not in" : operation);
      attach(result, binary(0));
    }
    return std::move(result.names.empty() ? result.operands[0] : result);
  }

  Expression binary(size_t level) {
    if (level == kArithmeticLevels.size()) return filtered(signed_value());
    Expression result = binary(level + 1);
    for (std::string_view operation; !(operation = accept_any(kArithmeticLevels[level])).empty();) {
      result = node(Form::arithmetic, operation, std::move(result), binary(level + 1));
    }
    return result;
  }

  Expression signed_value() {
    const std::string_view sign = accept_any({"-", "+"});
    if (sign.empty()) return postfixed(primary());
    const TokenStream::Level level(tokens_);
    return node(Form::arithmetic, sign, literal(0), signed_value());
  }

  Expression filtered(Expression result) {
    while (true) {
      if (tokens_.accept("|")) {
        result = filter(std::move(result));
      } else if (tokens_.accept("is")) {
        result = test(std::move(result));
      } else {
        return result;
      }
    }
  }

  Expression test(Expression subject) {
    const bool negated = tokens_.accept("not");
    Expression result = node(Form::test, name(), std::move(subject));
    const bool word_follows =
        next_is(Token::Kind::name) && !tokens_.at("else") && !tokens_.at("or") && !tokens_.at("and");
    if (tokens_.accept("(")) {
      arguments(result);
    } else if (word_follows || next_is(Token::Kind::string) || next_is(Token::Kind::number) ||
               tokens_.at("[") || tokens_.at("{")) {
      attach(result, postfixed(primary()));
    }
    if (negated) return node(Form::negation, {}, std::move(result));
    return result;
  }

  Expression postfixed(Expression result) {
    while (true) {
      if (tokens_.accept(".")) {
        result = next_is(Token::Kind::number) ? node(Form::item, {}, std::move(result), number())
                                              : node(Form::attribute, name(), std::move(result));
      } else if (tokens_.accept("[")) {
        result = subscript(std::move(result));
      } else if (tokens_.accept("(")) {
        result = node(Form::call, {}, std::move(result));
        arguments(result);
      } else {
        return result;
      }
    }
  }

  Expression subscript(Expression container) {
    const auto bound = [&] { return tokens_.at(":") || tokens_.at("]") ? literal(nullptr) : expression(); };
    Expression result = node(Form::item, {}, std::move(container), bound());
    if (tokens_.accept(":")) {
      result.kind = Form::slice;
      attach(result, bound());
      attach(result, tokens_.accept(":") ? bound() : literal(nullptr));
    }
    tokens_.expect("]");
    return result;
  }

  Expression number() {
    const std::string_view text = tokens_.take(Token::Kind::number, "a number");
    int64_t integer = 0;
    const auto [end, error] = std::from_chars(text.begin(), text.end(), integer);
    if (end == text.end() && error == std::errc()) return literal(integer);
    double real = 0;
    std::from_chars(text.begin(), text.end(), real);
    return literal(real);
  }

  Expression primary() {
    if (next_is(Token::Kind::number)) return number();
    if (next_is(Token::Kind::string)) {
      std::string text;
      while (next_is(Token::Kind::string)) text += tokens_.take(Token::Kind::string, "a string");
      return literal(std::move(text));
    }
    if (tokens_.accept("(")) {
      Expression inner = tokens_.at(")") ? node(Form::tuple, {}) : tuple();
      tokens_.expect(")");
      return inner;
    }
    if (tokens_.accept("[")) {
      Expression list{Form::list};
      members("]", [&] { attach(list, expression()); });
      return list;
    }
    if (tokens_.accept("{")) {
      Expression dict{Form::dict};
      members("}", [&] {
        attach(dict, expression());
        tokens_.expect(":");
        attach(dict, expression());
      });
      return dict;
    }
    const std::string& word = tokens_.take(Token::Kind::name, "a value");
    if (word == "true" || word == "True") return literal(true);
    if (word == "false" || word == "False") return literal(false);
    if (word == "none" || word == "None") return literal(nullptr);
    return {Form::variable, word};
  }

  TokenStream& tokens_;
};

}  // namespace

Expression parse_expression(TokenStream& tokens, bool with_conditional) {
  return ExpressionParser(tokens).expression(with_conditional);
}

Expression parse_tuple(TokenStream& tokens, bool with_conditional) {
  return ExpressionParser(tokens).tuple(with_conditional);
}

Expression parse_filter(TokenStream& tokens, Expression subject) {
  return ExpressionParser(tokens).filter(std::move(subject));
}

}  // namespace troupe::jinja
