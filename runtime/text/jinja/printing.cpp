#include <algorithm>
#include <cmath>
#include <utility>

#include "runtime/common/error.h"
#include "runtime/text/jinja/operators.h"
#include "runtime/text/unicode/unicode.h"

namespace troupe::jinja {
namespace {

void put(std::string& out, std::string_view text) {
  Budget::spend_on_bytes(text.size());
  Budget::check_string(out.size() + text.size());
  out += text;
}

std::string real_to_text(double number) {
  std::string text = fmt::format("{}", number);
  if (text.find_first_not_of("-0123456789") == std::string::npos) text += ".0";
  return text;
}

// Writes `text` in quotes. Python's and JSON's strings differ in which other characters they escape, and how.
void put_quoted(std::string& out, std::string_view text, char quote,
                const std::function<std::string(char32_t)>& escape) {
  Budget::spend_on_characters(text.size());
  out += quote;
  for (size_t position = 0; position < text.size();) {
    const char32_t character = unicode::next(text, position);
    if (character == '\\' || character == static_cast<char32_t>(quote)) out += '\\';
    if (character == '\n' || character == '\r' || character == '\t') {
      out += character == '\n' ? "\\n" : character == '\r' ? "\\r" : "\\t";
    } else if (const std::string escaped = escape(character); !escaped.empty()) {
      put(out, escaped);
    } else {
      unicode::append(out, character);
    }
  }
  put(out, {&quote, 1});
}

std::string python_escape(uint32_t character) {
  if (unicode::is_printable(character)) return {};
  if (character < 0x100) return fmt::format("\\x{:02x}", character);
  return character < 0x10000 ? fmt::format("\\u{:04x}", character) : fmt::format("\\U{:08x}", character);
}

void put_repr(std::string& out, const Value& value) {
  std::string_view separator;
  if (value.is(Type::string)) {
    const std::string& text = value.string();
    const bool double_quotes = text.find('\'') != std::string::npos && text.find('"') == std::string::npos;
    put_quoted(out, text, double_quotes ? '"' : '\'', python_escape);
  } else if (value.is(Type::dict)) {
    put(out, "{");
    for (const auto& [key, item] : value.entries()) {
      put(out, std::exchange(separator, ", "));
      put_repr(out, key);
      put(out, ": ");
      put_repr(out, item);
    }
    put(out, "}");
  } else if (value.has_items()) {
    put(out, value.is(Type::tuple) ? "(" : "[");
    for (const Value& item : value.items()) {
      put(out, std::exchange(separator, ", "));
      put_repr(out, item);
    }
    put(out, !value.is(Type::tuple) ? "]" : value.items().size() == 1 ? ",)" : ")");
  } else {
    put(out, value.is(Type::undefined) ? "Undefined" : to_text(value));
  }
}

class JsonWriter {
 public:
  explicit JsonWriter(const Arguments& options)
      : ascii_(options.get(0, "ensure_ascii").truthy()),
        sorted_(options.get(3, "sort_keys").truthy()),
        indent_(options.get(1, "indent", nullptr)) {
    if (indent_.is_integral()) indent_ = arithmetic("*", " ", indent_);
    if (!indent_.is(Type::none)) comma_ = ",";
    if (const Value separators = options.get(2, "separators"); separators.truthy()) {
      comma_ = get_item(separators, 0).string();
      colon_ = get_item(separators, 1).string();
    }
  }

  void write(const Value& value, int level) {
    if (value.is(Type::dict)) {
      Entries entries = value.entries();
      if (sorted_) std::ranges::stable_sort(entries, less, &Entries::value_type::first);
      write_container("{", "}", entries.size(), level, [&](size_t i) {
        const auto& [key, item] = entries[i];
        write_string(key.is(Type::string) ? key.string() : scalar(key));
        put(out, colon_);
        write(item, level + 1);
      });
    } else if (value.has_items()) {
      write_container("[", "]", value.items().size(), level,
                      [&](size_t i) { write(value.items()[i], level + 1); });
    } else if (value.is(Type::string)) {
      write_string(value.string());
    } else {
      put(out, scalar(value));
    }
  }

  std::string out;

 private:
  static std::string scalar(const Value& value) {
    if (value.is(Type::none)) return "null";
    if (value.is(Type::boolean)) return value.truthy() ? "true" : "false";
    if (!value.is_number()) value.mismatch("a value that JSON can hold");
    if (std::isnan(value.real())) return "NaN";
    if (std::isinf(value.real())) return value.real() > 0 ? "Infinity" : "-Infinity";
    return to_text(value);
  }

  void write_string(std::string_view text) {
    put_quoted(out, text, '"', [this](uint32_t character) -> std::string {
      if (character == '\b' || character == '\f') return character == '\b' ? "\\b" : "\\f";
      if (character >= 0x20 && (!ascii_ || character < 0x7F)) return {};
      if (character < 0x10000) return fmt::format("\\u{:04x}", character);
      return fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (character >> 10), 0xDC00 + (character & 0x3FF));
    });
  }

  void write_container(std::string_view open, std::string_view close, size_t size, int level,
                       const std::function<void(size_t)>& write_member) {
    put(out, open);
    for (size_t i = 0; i < size; ++i) {
      if (i > 0) put(out, comma_);
      break_line(level + 1);
      write_member(i);
    }
    if (size > 0) break_line(level);
    put(out, close);
  }

  void break_line(int level) {
    if (indent_.is(Type::none)) return;
    put(out, "\n");
    for (int i = 0; i < level; ++i) put(out, indent_.string());
  }

  bool ascii_;
  bool sorted_;
  Value indent_;
  std::string comma_ = ", ";
  std::string colon_ = ": ";
};

}  // namespace

std::string to_text(const Value& value) {
  switch (value.type()) {
    case Type::undefined:
      return {};
    case Type::none:
      return "None";
    case Type::boolean:
      return value.truthy() ? "True" : "False";
    case Type::integer:
      return std::to_string(value.integer());
    case Type::real:
      return real_to_text(value.real());
    case Type::string:
      Budget::spend_on_bytes(value.string().size());
      return value.string();
    default:
      return value.has_items() || value.is(Type::dict) ? to_repr(value) : "<object>";
  }
}

std::string to_repr(const Value& value) {
  std::string out;
  put_repr(out, value);
  return out;
}

std::string to_json(const Value& value, const Arguments& options) {
  JsonWriter writer(options);
  writer.write(value, 0);
  return std::move(writer.out);
}

}  // namespace troupe::jinja
