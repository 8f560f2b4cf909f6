#include "runtime/etcd/log.h"

#include <fstream>

#include "runtime/common/error.h"
#include "runtime/common/files.h"
#include "runtime/store/disk.h"

namespace troupe::etcd {
namespace {

constexpr int64_t kChunkBytes = 512 << 10;  // etcd takes 1.5 MiB at once
constexpr int kChangesAtOnce = 200;

// The table `contents` describes one head's files, so it is not in the log. These triggers add its rows
// during a replay, before the store's own triggers count their uses.
constexpr char kNoteArrivals[] = R"(
CREATE TEMP TABLE arrived (hash TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TEMP TRIGGER version_arrives BEFORE INSERT ON main.versions BEGIN
  INSERT OR IGNORE INTO contents (hash, bytes) VALUES (new.content, new.bytes);
  INSERT OR IGNORE INTO arrived VALUES (new.content);
END;
CREATE TEMP TRIGGER object_arrives BEFORE INSERT ON main.objects BEGIN
  INSERT OR IGNORE INTO contents (hash, bytes) VALUES (new.hash, new.bytes);
END;
)";
constexpr char kForgetArrivals[] =
    "DROP TRIGGER version_arrives; DROP TRIGGER object_arrives; DROP TABLE arrived";

std::string log_key(int64_t position) { return fmt::format("log/{:020}", position); }

std::string chunk_key(const std::string& snapshot, int64_t offset) {
  return fmt::format("snapshots/{}/{:08}", snapshot, offset / kChunkBytes);
}

[[noreturn]] void refuse_foreign_copy() {
  fail(ErrorKind::conflict,
       "this head's store holds changes that etcd's catalogue lacks. To follow etcd, move the store's folder "
       "away. To serve this store, make it the first node's, under another etcd_prefix");
}

void download(Client& etcd, const Snapshot& snapshot, const std::filesystem::path& file) {
  std::ofstream out(file, std::ios::binary);
  for (int64_t offset = 0; offset < snapshot.bytes; offset += kChunkBytes) {
    const std::vector<Entry> chunk = etcd.read(Span::of(chunk_key(snapshot.name, offset)), 1);
    if (chunk.empty()) fail(ErrorKind::unavailable, "etcd's snapshot was replaced while it was read");
    out << chunk[0].value;
  }
  if (!out.flush()) fail(ErrorKind::unavailable, "cannot write {}", file.string());
}

void install(Database& copy, const Snapshot& snapshot) {
  for (const std::string& table : shared_tables())
    copy.run_script(
        fmt::format("DELETE FROM main.{0}; INSERT INTO main.{0} SELECT * FROM snapshot.{0}", table));
  write_tip(copy, snapshot.tip);
}

// Each entry is the tip that it follows, a line break, and its changes.
void replay_log(Client& etcd, Database& copy, const Tip& goal) {
  Tip tip = read_tip(copy);
  while (tip.position < goal.position) {
    const std::vector<Entry> entries =
        etcd.read({log_key(tip.position + 1), log_key(goal.position + 1)}, kChangesAtOnce);
    if (entries.empty() || entries[0].key != log_key(tip.position + 1))
      fail(ErrorKind::unavailable, "etcd's log was shortened while it was read");
    for (const Entry& entry : entries) {
      const std::string start = tip.text() + '\n';
      if (!entry.value.starts_with(start)) refuse_foreign_copy();
      std::string changes = entry.value.substr(start.size());
      tip = tip.after(changes);
      copy.replay(std::move(changes));
    }
  }
  if (tip != goal) refuse_foreign_copy();
  write_tip(copy, tip);
}

}  // namespace

Tip read_tip(Database& copy) {
  const std::vector<std::string> rows = copy.texts("SELECT tip FROM main.replica");
  return rows.empty() ? Tip() : Tip::parse(rows[0]);
}

void write_tip(Database& copy, const Tip& tip) {
  copy.run("INSERT OR REPLACE INTO main.replica (rowid, tip) VALUES (1, ?)", tip.text());
}

bool append_to_log(Client& etcd, const Term& term, const Tip& before, const std::string& changes) {
  const Tip after = before.after(changes);
  const Change change{
      .conditions = {{kLeaderKey, term.text()}, {kTipKey, before.text()}},
      .puts = {{log_key(after.position), before.text() + '\n' + changes}, {kTipKey, after.text()}}};
  // The conditions also fail if a try at another member of etcd has made this very change.
  return etcd.change(change) || read_state(etcd).tip == after;
}

void write_snapshot(Client& etcd, const Term& term, const StoreLayout& store, const Snapshot& last,
                    const std::string& name) {
  const ScratchFolder folder(store.incoming());
  const std::filesystem::path file = folder.path() / "snapshot";
  Database tables(file);
  tables.run("ATTACH ? AS live", store.catalogue().string());
  tables.run("BEGIN");  // all as of one moment, and with no lock on the store's writes
  for (const std::string& table : shared_tables())
    tables.run(fmt::format("CREATE TABLE {0} AS SELECT * FROM live.{0}", table));
  const Tip tip = Tip::parse(tables.texts("SELECT tip FROM live.replica").at(0));
  tables.run("COMMIT");

  const auto write = [&](std::vector<Entry> puts, std::vector<Span> deletions) {
    // The second condition keeps an earlier try, which etcd gets late, from undoing this one.
    if (!etcd.change({{{kLeaderKey, term.text()}, {kSnapshotKey, last.text()}},
                      std::move(puts),
                      std::move(deletions)}))
      fail(ErrorKind::unavailable, "this head lost the lead while it wrote a snapshot");
  };
  const MappedFile mapped(file);
  const Snapshot snapshot{name, std::ssize(mapped.bytes()), tip};
  for (int64_t offset = 0; offset < snapshot.bytes; offset += kChunkBytes)
    write({{chunk_key(name, offset), std::string(mapped.bytes().substr(offset, kChunkBytes))}}, {});

  std::vector<Entry> puts = {{kSnapshotKey, snapshot.text()}};
  if (last.name.empty()) puts.push_back({kTipKey, tip.text()});
  const Span all = Span::within("snapshots"), own = Span::within("snapshots/" + name);
  write(std::move(puts),
        {{all.from, own.from}, {own.to, all.to}, {log_key(0), log_key(last.tip.position + 1)}});
}

void require_blank(Database& copy) {
  for (const std::string& table : shared_tables()) {
    if (copy.integer("SELECT 1 FROM " + table) != 0) refuse_foreign_copy();
  }
}

std::vector<std::string> catch_up(Client& etcd, Database& copy, const std::filesystem::path& scratch) {
  const State state = read_state(etcd);
  const Tip own = read_tip(copy);
  if (own == state.tip) return {};
  if (state.tip.origin.empty()) fail(ErrorKind::unavailable, "etcd holds no catalogue");
  const bool related = own.origin == state.tip.origin;
  if (!related) require_blank(copy);
  const bool needs_snapshot = !related || (own.position < state.snapshot.tip.position &&
                                           etcd.read(Span::of(log_key(own.position + 1)), 1).empty());

  copy.run("PRAGMA temp_store = MEMORY");
  std::optional<ScratchFolder> folder;
  if (!copy.texts("SELECT 1 FROM pragma_database_list WHERE name = 'snapshot'").empty())
    copy.run("DETACH snapshot");  // left by a try that failed
  if (needs_snapshot) {
    const std::filesystem::path file = folder.emplace(scratch).path() / "snapshot";
    download(etcd, state.snapshot, file);
    copy.run("ATTACH ? AS snapshot", file.string());
  }
  Transaction transaction(copy);
  copy.run_script(kNoteArrivals);
  if (needs_snapshot) install(copy, state.snapshot);
  replay_log(etcd, copy, state.tip);
  std::vector<std::string> arrived = copy.texts("SELECT hash FROM arrived");
  copy.run_script(kForgetArrivals);
  transaction.commit();
  if (needs_snapshot) copy.run("DETACH snapshot");
  return arrived;
}

}  // namespace troupe::etcd
