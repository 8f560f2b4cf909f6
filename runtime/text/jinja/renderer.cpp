#include "runtime/text/jinja/renderer.h"

#include <algorithm>
#include <deque>
#include <unordered_map>

#include "runtime/common/error.h"
#include "runtime/text/jinja/builtins.h"
#include "runtime/text/jinja/operators.h"

namespace troupe::jinja {
namespace {

constexpr int kMaxRecursion = 500;        // statements and expressions in progress, macros included
constexpr size_t kNamedValueBytes = 128;  // a variable, an argument or a namespace's entry

// Each pass of a loop and each call of a macro has a scope, and `set` writes to the innermost.
struct Scope {
  std::shared_ptr<Scope> outer;
  std::unordered_map<std::string_view, Value> variables;
  Budget::Holding holding;

  void set(std::string_view name, const Value& value) {
    if (variables.insert_or_assign(name, value).second) holding.add(kNamedValueBytes);
  }
};
using ScopePointer = std::shared_ptr<Scope>;

ScopePointer inside(const ScopePointer& outer) {
  Budget::spend(2);
  auto scope = std::make_shared<Scope>();
  scope->outer = outer;
  return scope;
}

// A namespace lasts as long as the rendering. Its entries are charged one by one, as they come.
struct Namespace {
  Entries entries;
  Budget::Holding holding;
};

enum class Flow { next, skip, leave };

class Renderer {
 public:
  std::string render(const Body& body, const Entries& variables) {
    const auto top = std::make_shared<Scope>();
    top->variables["namespace"] = Value::function([this](const Arguments& arguments) {
      Namespace& made = namespaces_.emplace_back();
      made.entries = to_entries(arguments);
      made.holding.add(kNamedValueBytes * (1 + made.entries.size()));
      return Value::name_space(namespaces_.size() - 1);
    });
    for (const auto& [name, value] : variables) top->variables[name.string()] = value;
    try {
      return capture(body, top).string();
    } catch (const Error& error) {
      refuse("line {}: {}", line_, error.what());
    }
  }

 private:
  struct Descent {
    explicit Descent(int& counter) : depth(counter) {
      Budget::spend();
      if (++depth > kMaxRecursion) refuse("it recurses deeper than {} levels", kMaxRecursion);
    }
    ~Descent() { --depth; }
    int& depth;
  };

  // Text that is being written counts too: each level of a recursion may hold some.
  struct Output {
    std::string text;
    Budget::Holding holding;

    void append(const Value& value) {
      append_text(text, value);
      if (text.size() > holding.bytes()) holding.add(text.capacity() - holding.bytes());
    }
  };

  Value capture(const Body& body, const ScopePointer& scope) {
    Output out;
    run(body, scope, out);
    return std::move(out.text);
  }

  Flow run(const Body& body, const ScopePointer& scope, Output& out) {
    for (const Statement& statement : body) {
      const Descent descent(depth_);
      line_ = statement.line;
      if (const Flow flow = run(statement, scope, out); flow != Flow::next) return flow;
    }
    return Flow::next;
  }

  Flow run(const Statement& statement, const ScopePointer& scope, Output& out) {
    const std::vector<Expression>& parts = statement.parts;
    switch (statement.kind) {
      case Statement::Kind::output:
        out.append(evaluate(parts[0], scope));
        break;
      case Statement::Kind::branch:
        for (size_t i = 0; i < parts.size(); ++i) {
          if (evaluate(parts[i], scope).truthy()) return run(statement.bodies[i], scope, out);
        }
        break;
      case Statement::Kind::loop:
        return run_loop(statement, scope, out);
      case Statement::Kind::assign:
        assign(parts[0], evaluate(parts[1], scope), scope);
        break;
      case Statement::Kind::capture:
        assign(parts[0], filter_block(statement, scope), scope);
        break;
      case Statement::Kind::filter:
        out.append(filter_block(statement, scope));
        break;
      case Statement::Kind::macro:
        assign(parts[0], define_macro(statement, scope), scope);
        break;
      case Statement::Kind::skip:
        return Flow::skip;
      case Statement::Kind::leave:
        return Flow::leave;
    }
    return Flow::next;
  }

  Flow run_loop(const Statement& loop, const ScopePointer& scope, Output& out) {
    const auto scope_for = [&](const Value& item) {
      ScopePointer pass = inside(scope);
      assign(loop.parts[0], item, pass);
      return pass;
    };
    Value list = to_list(evaluate(loop.parts[1], scope));
    if (loop.parts.size() > 2) {
      Items kept;
      for (const Value& item : list.items()) {
        if (evaluate(loop.parts[2], scope_for(item)).truthy()) append_item(kept, item);
      }
      list = std::move(kept);
    }
    for (size_t index = 0; index < list.items().size(); ++index) {
      const ScopePointer pass = scope_for(list.items()[index]);
      pass->variables["loop"] = Value::loop(list, index);
      if (run(loop.bodies[0], pass, out) == Flow::leave) break;
    }
    return list.items().empty() && loop.bodies.size() > 1 ? run(loop.bodies[1], inside(scope), out)
                                                          : Flow::next;
  }

  Value filter_block(const Statement& block, const ScopePointer& scope) {
    const ScopePointer inner = inside(scope);
    inner->variables[kCaptured] = capture(block.bodies[0], inner);
    return evaluate(block.parts.back(), inner);
  }

  // Arguments that match no parameter go to varargs and kwargs, if the macro uses those.
  static void take_spare_arguments(const Statement& macro, const Arguments& arguments, Scope& call) {
    const size_t count = macro.parts.size() / 2;
    const size_t filled = std::min(count, arguments.positional.size());
    const std::vector<std::string>& used = macro.parts[0].names;
    if (std::ranges::count(used, "varargs")) {
      call.set("varargs",
               {Items(arguments.positional.begin() + filled, arguments.positional.end()), Type::tuple});
    } else if (arguments.positional.size() > count) {
      refuse("a macro is given too many arguments");
    }
    if (!std::ranges::count(used, "kwargs")) return;
    Entries spare;
    for (const auto& [name, value] : arguments.named) {
      size_t i = filled;
      while (i < count && macro.parts[2 * i + 1].value.string() != name) ++i;
      Budget::spend(i - filled);
      if (i == count) set_entry(spare, name, value);
    }
    call.set("kwargs", std::move(spare));
  }

  // The scope holds the macro, so the macro must not hold the scope.
  Value define_macro(const Statement& macro, const ScopePointer& scope) {
    return Value::function([this, &macro, home = std::weak_ptr(scope)](const Arguments& arguments) {
      if (home.expired()) refuse("a macro is called after the block that defined it has ended");
      const ScopePointer call = inside(home.lock());
      take_spare_arguments(macro, arguments, *call);
      for (size_t i = 0; i < macro.parts.size() / 2; ++i) {
        const Expression& parameter = macro.parts[2 * i + 1];
        const Value* given = arguments.find(i, parameter.value.string());
        assign(parameter, given ? *given : evaluate(macro.parts[2 * i + 2], call), call);
      }
      return capture(macro.bodies[0], call);
    });
  }

  void assign(const Expression& target, const Value& value, const ScopePointer& scope) {
    Budget::spend(4);
    if (target.kind == Expression::Kind::variable) {
      scope->set(target.value.string(), value);
    } else if (target.kind == Expression::Kind::attribute) {
      const Value owner = evaluate(target.operands[0], scope);
      if (!owner.is(Type::name_space)) owner.mismatch("a namespace");
      Namespace& space = namespaces_[owner.index()];
      if (!find_entry(space.entries, target.value)) space.holding.add(kNamedValueBytes);
      set_entry(space.entries, target.value, value);
    } else {
      const Value list = to_list(value);
      const size_t count = target.operands.size();
      if (list.items().size() != count)
        refuse("can't unpack {} values into {} names", list.items().size(), count);
      for (size_t i = 0; i < count; ++i) assign(target.operands[i], list.items()[i], scope);
    }
  }

  static Value look_up(const Value& name, const Scope* scope) {
    for (; scope; scope = scope->outer.get()) {
      Budget::spend();
      if (const auto found = scope->variables.find(name.string()); found != scope->variables.end())
        return found->second;
    }
    return find_global(name);
  }

  Value member(const Value& owner, const Value& key, Value (*get)(const Value&, const Value&)) const {
    if (!owner.is(Type::name_space)) return get(owner, key);
    const Value* found = find_entry(namespaces_[owner.index()].entries, key);
    return found ? *found : Value::undefined(key);
  }

  Items evaluate_all(const std::vector<Expression>& expressions, const ScopePointer& scope) {
    const Budget::Holding holding(expressions.size() * sizeof(Value));
    Items values;
    values.reserve(expressions.size());
    for (const Expression& expression : expressions) values.push_back(evaluate(expression, scope));
    return values;
  }

  Value invoke(const Expression& call, const ScopePointer& scope) {
    const Items values = evaluate_all(call.operands, scope);
    Budget::Holding holding(2 * values.size() * sizeof(Value));
    auto named = values.end() - std::ssize(call.names);
    Arguments arguments{{values.begin() + 1, named}};
    const auto add_named = [&](const std::string& name, const Value& value) {
      holding.add(kNamedValueBytes + name.size());
      arguments.named.emplace_back(name, value);
    };
    for (const std::string& name : call.names) {
      const Value& value = *named++;
      if (name == "**") {
        for (const auto& [key, item] : value.entries()) add_named(key.string(), item);
      } else if (name == "*") {
        const Value list = to_list(value);
        holding.add(2 * list.items().size() * sizeof(Value));
        Budget::spend(list.items().size());
        std::ranges::copy(list.items(), std::back_inserter(arguments.positional));
      } else {
        add_named(name, value);
      }
    }
    if (call.kind == Expression::Kind::call) return values[0].call(arguments);
    if (call.kind == Expression::Kind::test) return apply_test(call.value.string(), values[0], arguments);
    return apply_filter(call.value.string(), values[0], arguments);
  }

  Value make_dict(const Expression& dict, const ScopePointer& scope) {
    const Items values = evaluate_all(dict.operands, scope);
    Entries entries;
    for (size_t i = 0; i < values.size(); i += 2) set_entry(entries, values[i], values[i + 1]);
    return entries;
  }

  bool compare_chain(const Expression& chain, const ScopePointer& scope) {
    Value left = evaluate(chain.operands[0], scope);
    for (size_t i = 0; i < chain.names.size(); ++i) {
      Value right = evaluate(chain.operands[i + 1], scope);
      if (!compare(chain.names[i], left, right)) return false;
      left = std::move(right);
    }
    return true;
  }

  Value evaluate(const Expression& expression, const ScopePointer& scope) {
    using enum Expression::Kind;
    const Descent descent(depth_);
    const auto operand = [&](size_t i) { return evaluate(expression.operands[i], scope); };
    switch (expression.kind) {
      case literal:
        return expression.value;
      case variable:
        return look_up(expression.value, scope.get());
      case list:
      case tuple:
        return {evaluate_all(expression.operands, scope), expression.kind == list ? Type::list : Type::tuple};
      case dict:
        return make_dict(expression, scope);
      case attribute:
        return member(operand(0), expression.value, get_attribute);
      case item:
        return member(operand(0), operand(1), get_item);
      case slice:
        return jinja::slice(operand(0), operand(1), operand(2), operand(3));
      case call:
      case filter:
      case test:
        return invoke(expression, scope);
      case arithmetic: {
        const Value left = operand(0);
        return jinja::arithmetic(expression.value.string(), left, operand(1));
      }
      case comparison:
        return compare_chain(expression, scope);
      case negation:
        return !operand(0).truthy();
      case conjunction:
      case disjunction: {
        const Value left = operand(0);
        return left.truthy() == (expression.kind == conjunction) ? operand(1) : left;
      }
      case conditional:
        return operand(operand(0).truthy() ? 1 : 2);
    }
    return {};
  }

  std::deque<Namespace> namespaces_;
  int depth_ = 0;
  int line_ = 1;
};

}  // namespace

std::string render_body(const Body& body, const Entries& variables) {
  return Renderer().render(body, variables);
}

}  // namespace troupe::jinja
