#include <fmt/chrono.h>

#include "cluster/command/commands.h"
#include "runtime/common/error.h"
#include "runtime/engine/memory_plan.h"
#include "runtime/source/cached_copies.h"

namespace troupe {
namespace {

using source::CachedCopy;

struct CacheArguments {
  std::vector<std::string> sources;
  double unused_seconds = 0;
  bool dry_run = false;
  bool json = false;
};

void run_cache_list(const CacheArguments& arguments) {
  Json rows = Json::array();
  for (const CachedCopy& copy : source::list_cached_copies()) {
    const time_t used = std::chrono::system_clock::to_time_t(copy.used);
    rows.push_back({{"source", copy.sources[0]},
                    {"folder", copy.folder},
                    {"bytes", copy.bytes},
                    {"used", used},
                    {"in_use", copy.in_use}});
    if (arguments.json) continue;
    rows.back()["size"] = describe_bytes(copy.bytes);
    rows.back()["used"] = copy.in_use ? "in use" : fmt::format("{:%F %R}", fmt::localtime(used));
  }
  if (arguments.json) return print_json(rows);
  print_columns(rows, {"source", "size", "used"});
}

void remove_copies(const std::vector<CachedCopy>& copies, bool dry_run, uint64_t freed = 0) {
  for (const CachedCopy& copy : copies) {
    if (!dry_run) freed += source::remove_cached_copy(copy);
    fmt::print("{} {}\n", dry_run ? "would remove" : "removed", cell(copy.sources[0]));
  }
  if (!dry_run) fmt::print("freed {}\n", describe_bytes(freed));
}

void run_cache_remove(const CacheArguments& arguments) {
  std::vector<CachedCopy> copies = source::list_cached_copies();
  for (const std::string& name : arguments.sources) {
    if (std::ranges::none_of(copies, [&](const CachedCopy& copy) { return is_copy_of(copy, name); }))
      fail(ErrorKind::not_found, "{} is not cached; see `cluster cache list`", name);
  }
  std::erase_if(copies, [&](const CachedCopy& copy) {
    return std::ranges::none_of(arguments.sources,
                                [&](const std::string& name) { return is_copy_of(copy, name); });
  });
  for (const CachedCopy& copy : copies) {
    if (copy.in_use) fail(ErrorKind::conflict, "{} is in use; stop its cluster first", copy.sources[0]);
  }
  remove_copies(copies, arguments.dry_run);
}

void run_cache_prune(const CacheArguments& arguments) {
  const auto oldest_kept = std::chrono::system_clock::now() - in_whole_seconds(arguments.unused_seconds);
  std::vector<CachedCopy> copies = source::list_cached_copies();
  std::erase_if(copies, [&](const CachedCopy& copy) { return copy.in_use || copy.used >= oldest_kept; });
  remove_copies(copies, arguments.dry_run,
                arguments.dry_run ? 0 : source::remove_broken_downloads(oldest_kept));
}

}  // namespace

void add_cache_commands(const Command& program) {
  const Command group = program.subcommand("cache", "List and delete this machine's downloaded models");
  const Command list = group.subcommand("list", "List what came from the hub and from S3");
  list.flag("--json", "As JSON", list.runs(run_cache_list).json);

  const Command remove = group.subcommand("remove", "Delete some of them");
  CacheArguments& named = remove.runs(run_cache_remove);
  remove.option("sources", "As listed; without @REVISION, every revision", named.sources).list().required();
  remove.flag("--dry-run", "Only say what would go", named.dry_run);

  const Command prune = group.subcommand("prune", "Delete those that have not been used for a time");
  CacheArguments& aged = prune.runs(run_cache_prune);
  prune
      .option("--unused-for", "Such as 30d",
              [&aged](const std::string& text) { aged.unused_seconds = parse_duration(text); })
      .required();
  prune.flag("--dry-run", "Only say what would go", aged.dry_run);
}

}  // namespace troupe
