#pragma once

#include <atomic>
#include <deque>
#include <filesystem>

#include "actors/system/actor.h"

namespace troupe {

// What one tenant has used of one adapter, and the meter has not yet read. The lanes add to it.
struct Account {
  std::atomic<int64_t> requests = 0;
  std::atomic<int64_t> prompt_tokens = 0;
  std::atomic<int64_t> cached_tokens = 0;
  std::atomic<int64_t> generated_tokens = 0;
};

// Brings a front's usage to the head, each token once. Reports are numbered, so one may be sent again. Those
// that the head does not confirm in a second wait in files, which a restarted front sends first. Part of the
// front's actor.
class UsageMeter {
 public:
  // With no folder, nothing is written.
  UsageMeter(const Actor& owner, std::filesystem::path folder);
  ~UsageMeter();

  std::shared_ptr<Account> account(const std::string& tenant, const std::string& adapter);
  // `then` runs once the head has all that is used so far, or has failed to take it.
  void flush(Task then);
  // Starts a flush. True if usage is still unconfirmed, and the head can be expected to take it.
  bool has_news();

 private:
  void read_accounts();
  void add_row(const client::UsageRow& row);
  void tick();
  void end_flushes(uint64_t up_to = UINT64_MAX);
  void send_next();
  std::vector<wire::ReportUsage> take_unsaved();
  std::filesystem::path file_of(const wire::ReportUsage& report) const;
  void save(const std::vector<wire::ReportUsage>& reports);

  struct Report {
    wire::ReportUsage message;
    bool sealed = false;  // it may have been sent, so it takes no more rows
    bool has_file = false;
    bool saved = false;  // as it stands
  };

  const Actor& owner_;
  const std::filesystem::path folder_;
  const uint64_t reporter_ = owner_.network.platform().random();
  int64_t sequence_ = 0;
  std::map<std::pair<std::string, std::string>, std::shared_ptr<Account>> accounts_;
  std::deque<Report> unconfirmed_;
  bool sending_ = false;
  bool failing_ = false;
  uint64_t confirmed_ = 0;
  std::multimap<uint64_t, Task> flushes_;  // by the count of confirmed reports that each waits for
  // The rows of the reports that are not sealed, by tenant, adapter and hour.
  std::map<std::tuple<std::string, std::string, int64_t>, std::pair<Report*, size_t>> open_rows_;
  std::atomic<bool> save_failed_ = false;
  const std::unique_ptr<Threads> writer_ = owner_.start_threads(1);
};

}  // namespace troupe
