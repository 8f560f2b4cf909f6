#include <algorithm>
#include <utility>

#include "runtime/common/error.h"
#include "runtime/text/jinja/syntax.h"

namespace troupe::jinja {
namespace {

class StatementParser {
 public:
  explicit StatementParser(std::string_view source) : tokens_(tokenize(source)) {}

  // Reads up to the first of the `closers`, and stops at its name. With none, reads to the end.
  Body body(const std::vector<std::string_view>& closers = {}) {
    const TokenStream::Level level(tokens_);
    Body statements;
    while (tokens_.peek().kind != Token::Kind::end) {
      Statement statement{Statement::Kind::output, tokens_.peek().line};
      const Token::Kind kind = tokens_.peek().kind;
      const std::string& text = tokens_.take(kind, "");
      if (kind == Token::Kind::text) {
        statement.parts.push_back({Expression::Kind::literal, text});
      } else if (kind == Token::Kind::output_begin) {
        statement.parts.push_back(parse_tuple(tokens_));
        end_tag();
      } else if (std::ranges::any_of(closers, [&](std::string_view closer) { return tokens_.at(closer); })) {
        return statements;
      } else {
        block(statement);
        end_tag();
      }
      statements.push_back(std::move(statement));
    }
    if (!closers.empty()) tokens_.unexpected(closers.back());
    return statements;
  }

 private:
  static Expression always() { return {Expression::Kind::literal, true}; }
  static Expression captured() { return {Expression::Kind::variable, kCaptured}; }
  Expression variable() { return {Expression::Kind::variable, tokens_.take(Token::Kind::name, "a name")}; }
  void end_tag() { tokens_.take(Token::Kind::tag_end, "the end of the tag"); }

  void add_body(Statement& statement, const std::vector<std::string_view>& closers) {
    tokens_.accept(":");
    end_tag();
    statement.bodies.push_back(body(closers));
  }

  // A body whose text is collected. No break leads out of it.
  void add_closed_body(Statement& statement, std::string_view closer) {
    const bool in_loop = std::exchange(in_loop_, false);
    add_body(statement, {closer});
    tokens_.expect(closer);
    in_loop_ = in_loop;
  }

  void block(Statement& statement) {
    const std::string& tag = tokens_.take(Token::Kind::name, "a tag's name");
    if (tag == "if") return branch(statement);
    if (tag == "for") return loop(statement);
    if (tag == "set") return assignment(statement);
    if (tag == "macro") return macro(statement);
    if (tag == "filter" || tag == "generation") {
      statement.kind = Statement::Kind::filter;
      statement.parts.push_back(tag == "filter" ? filters(parse_filter(tokens_, captured())) : captured());
      return add_closed_body(statement, "end" + tag);
    }
    if (!in_loop_ || (tag != "break" && tag != "continue")) {
      refuse("line {}: the tag '{}' is misplaced or not supported", statement.line, tag);
    }
    statement.kind = tag == "break" ? Statement::Kind::leave : Statement::Kind::skip;
  }

  void branch(Statement& statement) {
    statement.kind = Statement::Kind::branch;
    do {
      statement.parts.push_back(parse_tuple(tokens_));
      add_body(statement, {"elif", "else", "endif"});
    } while (tokens_.accept("elif"));
    if (tokens_.accept("else")) {
      statement.parts.push_back(always());
      add_body(statement, {"endif"});
    }
    tokens_.expect("endif");
  }

  void loop(Statement& statement) {
    statement.kind = Statement::Kind::loop;
    statement.parts.push_back(target());
    tokens_.expect("in");
    statement.parts.push_back(parse_tuple(tokens_, false));
    if (tokens_.accept("if")) statement.parts.push_back(parse_expression(tokens_));
    const bool in_loop = std::exchange(in_loop_, true);
    add_body(statement, {"else", "endfor"});
    in_loop_ = in_loop;
    if (tokens_.accept("else")) add_body(statement, {"endfor"});
    tokens_.expect("endfor");
  }

  void assignment(Statement& statement) {
    statement.parts.push_back(target());
    if (tokens_.accept("=")) {
      statement.kind = Statement::Kind::assign;
      statement.parts.push_back(parse_tuple(tokens_));
    } else {
      statement.kind = Statement::Kind::capture;
      statement.parts.push_back(filters(captured()));
      add_closed_body(statement, "endset");
    }
  }

  void macro(Statement& statement) {
    statement.kind = Statement::Kind::macro;
    statement.parts.push_back(variable());
    tokens_.expect("(");
    while (!tokens_.at(")")) {
      statement.parts.push_back(variable());
      statement.parts.push_back(tokens_.accept("=") ? parse_expression(tokens_)
                                                    : Expression{Expression::Kind::literal});
      if (!tokens_.accept(",")) break;
    }
    tokens_.expect(")");
    const size_t start = tokens_.position();
    add_closed_body(statement, "endmacro");
    for (const char* name : {"varargs", "kwargs"}) {
      if (tokens_.passed_variable(start, name)) statement.parts[0].names.emplace_back(name);
    }
  }

  Expression filters(Expression subject) {
    while (tokens_.accept("|")) subject = parse_filter(tokens_, std::move(subject));
    return subject;
  }

  // A name, a namespace's attribute, or several targets between commas.
  Expression target() {
    const TokenStream::Level level(tokens_);
    Expression all{Expression::Kind::tuple};
    do {
      if (tokens_.accept("(")) {
        all.operands.push_back(target());
        tokens_.expect(")");
      } else {
        all.operands.push_back(variable());
        if (tokens_.accept("."))
          all.operands.back() = {Expression::Kind::attribute, variable().value, {all.operands.back()}};
      }
    } while (tokens_.accept(","));
    return std::move(all.operands.size() == 1 ? all.operands[0] : all);
  }

  TokenStream tokens_;
  bool in_loop_ = false;
};

}  // namespace

Body parse_template(std::string_view source) { return StatementParser(source).body(); }

}  // namespace troupe::jinja
