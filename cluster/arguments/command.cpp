#include "cluster/arguments/command.h"

#include <CLI/CLI.hpp>
#include <algorithm>

#include "runtime/common/error.h"

namespace troupe {
namespace {

// Flags may be spelt with underscores.
void normalise_flags(std::vector<std::string>& words) {
  for (std::string& word : words) {
    if (word == "--") return;
    if (word.starts_with("--")) std::replace(word.begin(), std::ranges::find(word, '='), '_', '-');
  }
}

// Prints subcommands, and flags if the word begins with a dash. If it prints nothing, the shell offers files.
void print_completions(const CLI::App* command, const std::map<std::string, OwnParser>& own_parsers,
                       const std::vector<std::string>& words) {
  const std::string begun = words.empty() ? "" : words.back();
  const auto offer = [&](const std::string& word) {
    if (word.starts_with(begun)) fmt::print("{}\n", word);
  };
  for (size_t i = 0; i + 1 < words.size(); ++i) {
    const auto named =
        command->get_subcommands([&](const CLI::App* child) { return child->check_name(words[i]); });
    if (!named.empty()) command = named[0];
  }
  for (const CLI::App* child : command->get_subcommands({})) {
    if (!child->get_group().empty()) offer(child->get_name());
  }
  if (!begun.starts_with('-')) return;
  if (const auto own = own_parsers.find(words[0]); own != own_parsers.end())
    std::ranges::for_each(own->second.flags(), offer);
  for (const CLI::Option* option : command->get_options()) {
    for (const std::string& name : option->get_lnames()) offer("--" + name);
  }
}

}  // namespace

Option Option::required() const { return Option(option_->required()); }

Option Option::repeated() const { return Option(option_->take_all()); }

Option Option::list() const { return Option(option_->expected(-1)->allow_extra_args()->take_all()); }

Option Option::or_from(const std::string& variable) const { return Option(option_->envname(variable)); }

Command::Command(const std::string& name, const std::string& description, const std::string& version)
    : app_(std::make_shared<CLI::App>(description, name)),
      own_parsers_(std::make_shared<std::map<std::string, OwnParser>>()) {
  app_->set_version_flag("--version", version);
}

Command Command::subcommand(const std::string& name, const std::string& description) const {
  CLI::App* child = app_->require_subcommand(1)->add_subcommand(name, description)->require_subcommand(0, 1);
  child->group(description.empty() ? "" : "Commands");
  return Command({app_, child});
}

void Command::subcommand(const std::string& name, const std::string& description, OwnParser parser) const {
  subcommand(name, description);
  own_parsers_->emplace(name, parser);
}

Option Command::option(const std::string& names, const std::string& help, Take take) const {
  const auto take_all = [names, take = std::move(take)](const CLI::results_t& values) {
    try {
      for (const std::string& value : values) take(value);
    } catch (const Error& error) {
      throw UsageError(names.substr(0, names.find(',')) + ": " + error.what());
    }
    return true;
  };
  return Option(
      app_->add_option(names, CLI::callback_t(take_all), help)->type_name(names[0] == '-' ? "VALUE" : ""));
}

Option Command::option(const std::string& names, const std::string& help, std::string& value) const {
  return option(names, help, [&value](const std::string& given) { value = given; });
}

Option Command::option(const std::string& names, const std::string& help,
                       std::vector<std::string>& values) const {
  return option(names, help, [&values](const std::string& given) { values.push_back(given); }).repeated();
}

Option Command::flag(const std::string& names, const std::string& help, std::function<void()> given) const {
  return Option(app_->add_flag_callback(names, std::move(given), help));
}

Option Command::flag(const std::string& names, const std::string& help, bool& given) const {
  return flag(names, help, [&given] { given = true; });
}

void Command::on_chosen(std::function<void()> action) const { app_->final_callback(std::move(action)); }

int Command::execute(std::vector<std::string> words) const {
  const auto complain = [this](std::string_view message, int status) {
    fmt::print(stderr, "{}: {}\n", app_->get_name(), message);
    return status;
  };
  if (!words.empty() && words[0] == "__complete") {
    print_completions(app_.get(), *own_parsers_, {words.begin() + 1, words.end()});
    return 0;
  }
  try {
    if (!words.empty() && own_parsers_->contains(words[0])) {
      own_parsers_->at(words[0]).run({words.begin() + 1, words.end()});
    } else {
      normalise_flags(words);
      std::ranges::reverse(words);
      app_->parse(words);
    }
    return std::fflush(stdout) == 0 ? 0 : complain("cannot write the output", 1);
  } catch (const CLI::Success& done) {
    return app_->exit(done);
  } catch (const CLI::ParseError& error) {
    return complain(fmt::format("{}\nRun it with --help to see its usage.", error.what()), 2);
  } catch (const UsageError& error) {
    return complain(error.what(), 2);
  } catch (const std::exception& error) {
    return complain(error.what(), 1);
  }
}

}  // namespace troupe
