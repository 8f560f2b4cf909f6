#include "runtime/store/catalogue.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>

#include <ctime>

#include "runtime/common/json.h"
#include "runtime/store/disk.h"

namespace troupe {
namespace {

constexpr off_t kReservedBytes = 1 << 20;

Database open_for_writing(const StoreLayout& layout) {
  Database database = layout.open_catalogue();
  database.run("PRAGMA journal_mode = WAL");  // so that readers never wait
  migrate_catalogue(database);
  return database;
}

}  // namespace

Catalogue::Catalogue(StoreLayout layout)
    : layout_(std::move(layout)),
      writer_{open_for_writing(layout_)},
      quick_{Database(layout_.catalogue())},
      slow_{Database(layout_.catalogue())} {
  set_room_aside();
}

void Catalogue::audit(const Author& author, const std::string& action, const std::string& subject,
                      const std::string& detail) {
  writer_.database.run(
      "INSERT INTO audit (time, who, via, action, subject, detail) VALUES (?, ?, ?, ?, ?, ?)",
      int64_t{std::time(nullptr)}, author.who, author.via, action, subject, detail);
  const Json line = {{"event", "audit"}, {"who", author.who},  {"via", author.via},
                     {"action", action}, {"subject", subject}, {"detail", detail}};
  unlogged_.push_back(line.dump(-1, ' ', false, Json::error_handler_t::replace));
}

// Audit lines are logged at every level but `off`.
void Catalogue::log_audit_lines() const {
  if (unlogged_.empty() || spdlog::get_level() == spdlog::level::off) return;
  const auto log = spdlog::default_logger()->clone(spdlog::default_logger()->name());
  log->set_level(spdlog::level::info);
  for (const std::string& line : unlogged_) log->info("{}", line);
}

// A failure is ignored, since the next collection tries again.
void Catalogue::set_room_aside() const {
  const Descriptor file(open(layout_.reserve().c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
  if (file) posix_fallocate(file.get(), 0, kReservedBytes);
}

bool Catalogue::give_room_back() const {
  std::error_code ignored;
  return std::filesystem::remove(layout_.reserve(), ignored);
}

}  // namespace troupe
