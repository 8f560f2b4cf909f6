#pragma once

#include "runtime/text/jinja/lexer.h"
#include "runtime/text/jinja/value.h"

namespace troupe::jinja {

struct Expression {
  enum class Kind {
    literal,      // `value`
    variable,     // named `value`
    list,         // items
    tuple,        // items
    dict,         // key, value, key, value...
    attribute,    // owner; named `value`
    item,         // container, key
    slice,        // sequence, start, stop, step
    call,         // function, arguments
    filter,       // subject, arguments; named `value`
    test,         // subject, arguments; named `value`
    arithmetic,   // left, right; by the operator `value`
    comparison,   // two or more, with `names` between them
    negation,     // operand
    conjunction,  // left, right
    disjunction,  // left, right
    conditional,  // condition, then, else
  };
  Kind kind;
  Value value;
  std::vector<Expression> operands;  // as listed above
  std::vector<std::string> names;    // of the last arguments; * and ** unpack theirs
  int height = 0;
};

struct Statement {
  enum class Kind {
    output,   // value
    branch,   // for each branch, a condition and a body
    loop,     // target, sequence, perhaps a condition; the body, perhaps one for an empty sequence
    assign,   // target, value
    capture,  // target, filters on kCaptured; the body
    filter,   // filters on kCaptured; the body
    macro,    // its name (with varargs and kwargs in `names`, if used), each parameter and default; the body
    skip,     // continue
    leave,    // break
  };
  Kind kind;
  int line;
  std::vector<Expression> parts;  // as listed above
  std::vector<std::vector<Statement>> bodies;
};
using Body = std::vector<Statement>;

// The variable that holds a block's text for its filters. No template can spell it.
inline constexpr std::string_view kCaptured = "captured text";

Body parse_template(std::string_view source);

Expression parse_expression(TokenStream& tokens, bool with_conditional = true);
// One expression, or several between commas.
Expression parse_tuple(TokenStream& tokens, bool with_conditional = true);
// A filter's name and arguments.
Expression parse_filter(TokenStream& tokens, Expression subject);

}  // namespace troupe::jinja
