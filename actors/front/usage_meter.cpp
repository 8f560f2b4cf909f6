#include "actors/front/usage_meter.h"

#include <spdlog/spdlog.h>

#include <ctime>
#include <set>

#include "actors/protocol/codec.h"
#include "runtime/common/files.h"
#include "runtime/store/disk.h"

namespace troupe {
namespace {

constexpr size_t kRowsInReport = 800;  // with the longest names, still one write to etcd
constexpr char kReportEnding[] = ".usage";

wire::ReportUsage read_report(const std::filesystem::path& file) {
  const wire::Envelope envelope = wire::decode_envelope(read_file(file, wire::kMaxMessageBytes));
  return std::get<wire::ReportUsage>(std::get<wire::ToAccounts>(envelope.body));
}

}  // namespace

UsageMeter::UsageMeter(const Actor& owner, std::filesystem::path folder)
    : owner_(owner), folder_(std::move(folder)) {
  std::error_code none;
  std::set<std::filesystem::path> files;
  for (const auto& entry : std::filesystem::directory_iterator(folder_, none)) {
    if (entry.path().extension() == kReportEnding) files.insert(entry.path());
  }
  for (const std::filesystem::path& file : files) {
    Result<wire::ReportUsage> report = attempt([&] { return read_report(file); });
    if (report.ok()) unconfirmed_.push_back({std::move(report.value()), true, true, true});
    if (!report.ok()) spdlog::error("the usage in {} is lost: {}", file.string(), report.failure().message);
  }
  owner_.every(1s, [this] { tick(); });
}

UsageMeter::~UsageMeter() {
  writer_->finish();
  read_accounts();
  save(take_unsaved());
}

std::shared_ptr<Account> UsageMeter::account(const std::string& tenant, const std::string& adapter) {
  std::shared_ptr<Account>& account = accounts_[{tenant, adapter}];
  if (!account) account = std::make_shared<Account>();
  return account;
}

void UsageMeter::flush(Task then) {
  read_accounts();
  flushes_.emplace(confirmed_ + unconfirmed_.size(), std::move(then));
  send_next();
}

bool UsageMeter::has_news() {
  flush([] {});
  return !unconfirmed_.empty() && !failing_ && owner_.network.connected(wire::kHead);
}

void UsageMeter::read_accounts() {
  const int64_t hour = std::time(nullptr) / 3600 * 3600;
  for (auto each = accounts_.begin(); each != accounts_.end();) {
    // This comes before the counts are read, since a request may add to them until it lets go.
    const bool closed = each->second.use_count() == 1;
    Account& account = *each->second;
    client::UsageRow row{each->first.first,
                         each->first.second,
                         hour,
                         account.requests.exchange(0),
                         account.prompt_tokens.exchange(0),
                         account.cached_tokens.exchange(0),
                         account.generated_tokens.exchange(0)};
    each = closed ? accounts_.erase(each) : std::next(each);
    if (row.requests + row.prompt_tokens + row.cached_tokens + row.generated_tokens > 0) add_row(row);
  }
}

void UsageMeter::add_row(const client::UsageRow& row) {
  auto& [report, index] = open_rows_[{row.tenant, row.adapter, row.hour}];
  if (report == nullptr) {
    if (unconfirmed_.empty() || unconfirmed_.back().sealed ||
        unconfirmed_.back().message.rows.size() == kRowsInReport)
      unconfirmed_.push_back({{reporter_, ++sequence_}});
    report = &unconfirmed_.back();
    index = report->message.rows.size();
    report->message.rows.push_back({row.tenant, row.adapter, row.hour});
  }
  using Row = client::UsageRow;
  for (const auto figure : {&Row::requests, &Row::prompt_tokens, &Row::cached_tokens, &Row::generated_tokens})
    report->message.rows[index].*figure += row.*figure;
  report->saved = false;
}

void UsageMeter::end_flushes(uint64_t up_to) {
  while (!flushes_.empty() && flushes_.begin()->first <= up_to) flushes_.extract(flushes_.begin()).mapped()();
}

void UsageMeter::tick() {
  const bool overdue = !unconfirmed_.empty();
  read_accounts();
  if (overdue) writer_->post([this, reports = take_unsaved()] { save(reports); });
  send_next();
}

void UsageMeter::send_next() {
  if (sending_) return;
  if (unconfirmed_.empty() || !owner_.network.connected(wire::kHead)) return end_flushes();
  sending_ = unconfirmed_.front().sealed = true;
  std::erase_if(open_rows_, [](const auto& each) { return each.second.first->sealed; });
  const auto answered = [this](const Result<Done>& taken) {
    sending_ = false;
    const bool failed_before = std::exchange(failing_, !taken.ok());
    if (failing_) {
      if (!failed_before)
        spdlog::warn("usage waits here, since the head can't take it: {}", taken.failure().message);
      return end_flushes();
    }
    if (unconfirmed_.front().has_file) {
      writer_->post([file = file_of(unconfirmed_.front().message)] {
        std::error_code ignored;
        std::filesystem::remove(file, ignored);
      });
    }
    unconfirmed_.pop_front();
    end_flushes(++confirmed_);
    send_next();
  };
  owner_.ask<Done>(wire::kHead, wire::ToAccounts(unconfirmed_.front().message), 1min, answered);
}

std::vector<wire::ReportUsage> UsageMeter::take_unsaved() {
  std::vector<wire::ReportUsage> reports;
  const bool again = save_failed_.exchange(false);
  for (Report& report : unconfirmed_) {
    if (folder_.empty() || (std::exchange(report.saved, true) && !again)) continue;
    report.has_file = true;
    reports.push_back(report.message);
  }
  return reports;
}

std::filesystem::path UsageMeter::file_of(const wire::ReportUsage& report) const {
  return folder_ / fmt::format("{:016x}-{:012}{}", report.reporter, report.sequence, kReportEnding);
}

void UsageMeter::save(const std::vector<wire::ReportUsage>& reports) try {
  for (const wire::ReportUsage& report : reports)
    write_durably(file_of(report), wire::encode(wire::Envelope{0, wire::ToAccounts(report)}));
} catch (const std::exception& error) {
  save_failed_ = true;
  spdlog::error("usage that the head lacks can't be saved: {}", error.what());
}

}  // namespace troupe
