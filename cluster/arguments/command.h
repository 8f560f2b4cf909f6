#pragma once

// A thin wrapper of CLI11, which is slow to compile. Only command.cpp includes it.

#include <functional>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace CLI {
class App;
class Option;
}  // namespace CLI

namespace troupe {

// Ends the command with status 2.
struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Option {
 public:
  explicit Option(CLI::Option* option) : option_(option) {}

  Option required() const;
  // It may be given again, each time with one value.
  Option repeated() const;
  // It takes all the values that follow it.
  Option list() const;
  // The value, if none is given, is that of this environment variable.
  Option or_from(const std::string& variable) const;

 private:
  CLI::Option* option_;
};

// For a command that parses its own flags, as `serve` does to follow other servers' rules.
struct OwnParser {
  void (*run)(const std::vector<std::string>& words);  // those after the command's name
  std::vector<std::string> (*flags)();                 // for completion
};

class Command {
 public:
  using Take = std::function<void(const std::string& value)>;

  // The top-level command.
  Command(const std::string& name, const std::string& description, const std::string& version);

  // One with no description is hidden.
  Command subcommand(const std::string& name, const std::string& description) const;
  // Call this one only on the top-level command.
  void subcommand(const std::string& name, const std::string& description, OwnParser parser) const;

  // `names` is such as "--port,-p", or a bare word for a positional argument. `take` sees each value, and
  // may refuse it with an Error.
  Option option(const std::string& names, const std::string& help, Take take) const;
  Option option(const std::string& names, const std::string& help, std::string& value) const;
  Option option(const std::string& names, const std::string& help, std::vector<std::string>& values) const;
  Option flag(const std::string& names, const std::string& help, std::function<void()> given) const;
  Option flag(const std::string& names, const std::string& help, bool& given) const;

  // Has `action` run if this command is the one chosen. Returns its arguments, for the options to fill in.
  template <class Arguments>
  Arguments& runs(void (*action)(const Arguments&)) const {
    const auto arguments = std::make_shared<Arguments>();
    on_chosen([action, arguments] { action(*arguments); });
    return *arguments;
  }

  // Parses the command line and runs the chosen command. Returns the exit status.
  // If the first word is __complete, it lists completions of the last word, for packaging/completion.
  int execute(std::vector<std::string> words) const;

 private:
  explicit Command(std::shared_ptr<CLI::App> app) : app_(std::move(app)) {}
  void on_chosen(std::function<void()> action) const;

  std::shared_ptr<CLI::App> app_;
  std::shared_ptr<std::map<std::string, OwnParser>> own_parsers_;  // of the program, by subcommand
};

}  // namespace troupe
