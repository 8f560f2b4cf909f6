// tests/data/stores/format-1 was written by release 0.1.0. Never write it again: every later release must
// open it.

#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <catch2/catch.hpp>
#include <csignal>

#include "runtime/adapter/check.h"
#include "runtime/adapter/lora_config.h"
#include "runtime/common/error.h"
#include "runtime/common/sha256.h"
#include "runtime/store/layout.h"
#include "runtime/store/store.h"
#include "tests/support/files.h"

namespace troupe {
namespace {

struct FirstFormat {
  static std::filesystem::path copy_into(const test::TempFolder& scratch) {
    std::filesystem::path folder = scratch.path() / "Zoë's store";
    copy(test::source_path("tests/data/stores/format-1"), folder, std::filesystem::copy_options::recursive);
    return folder;
  }

  AdapterContent content_of(const std::string& name) const {
    return AdapterContent(store.read(store.find(name).value_or(StoredVersion{}).content));
  }

  test::TempFolder scratch;
  std::filesystem::path folder = copy_into(scratch);
  Store store{folder};
};

std::string history_of(const Store& store) {
  std::string lines;
  for (const StoredVersion& name : store.list("", 100)) {
    for (const StoredVersion& kept : store.versions(name.name)) {
      lines += fmt::format("{}|{}{}|{:.8}|{}|{}|{}\n", kept.name, kept.version, kept.current ? "*" : "",
                           kept.content, kept.source, kept.bytes, kept.created);
    }
  }
  return lines;
}

// Of each tensor's key, shape and bytes in turn.
std::string digest_of_tensors(const AdapterContent& content) {
  std::string all;
  for (const auto& [key, tensor] : content.tensors())
    (all += key + describe_shape(tensor.shape)) += tensor.bytes;
  return sha256_hex(all).substr(0, 16);
}

std::string schema_of(const std::filesystem::path& folder) {
  Database catalogue(StoreLayout(folder).catalogue());
  std::string schema;
  for (Statement rows = catalogue.query("SELECT sql FROM sqlite_schema ORDER BY name"); rows.next();)
    schema += rows.text(0) + "\n";
  return schema;
}

TEST_CASE_METHOD(FirstFormat, "a store of format 1 opens whole") {
  CHECK(history_of(store) ==
        "acme/café au lait|1*|246c696e|upload|6352|1798275243\n"
        "half|1*|196062b9|linear blend of 0.5 × twin|5408|1798275244\n"
        "sql|3|0e3f9470|/srv/adapters/tokens|10800|1798275243\n"
        "sql|2*|8d9f3a37|/srv/adapters/pickle|10264|1798275242\n"
        "sql|1|3a258d0a|/srv/adapters/r1|6168|1798275242\n"
        "twin|1*|3a258d0a|/srv/adapters/r1|6168|1798275243\n");
  CHECK(store.collect().empty());
  const StoreTotals totals = back_up_store(folder, scratch.path() / "backup");  // which checks every hash
  CHECK(std::tuple(totals.names, totals.contents, totals.bytes) == std::tuple(4U, 5U, 38992U));
}

TEST_CASE_METHOD(FirstFormat, "a store of format 1 gives the adapters that were put in") {
  // The digests are of the files that PEFT saved.
  const auto [version, digest, type, rank, alpha] =
      GENERATE(table<int, std::string, DType, int, int>({{1, "2cd8deb3d566431e", DType::f32, 1, 2},
                                                         {2, "d180589befcc6f7e", DType::f16, 4, 8},
                                                         {3, "9cd12b2ee94bfec5", DType::bf16, 4, 8}}));
  store.roll_back("sql", version);
  const AdapterContent content = content_of("sql");
  CHECK(digest_of_tensors(content) == digest);
  CHECK(content.tensors().begin()->second.type == type);
  CHECK(parse_lora_config(content.config()).alpha == alpha);
  const Architecture base = read_architecture(test::source_path("tests/data/models/llama"));
  CHECK(check_adapter(content, base).ranks == std::vector{rank});
}

TEST_CASE_METHOD(FirstFormat, "a store of format 1 gives its text files and its blend") {
  CHECK(content_of("acme/café au lait").text_files() ==
        NamedFiles{{"chat_template.jinja", "{% for m in messages %}«{{ m.content }}»{% endfor %}"},
                   {"generation_config.json", "{\"eos_token_id\": [2, 7]}\n"}});
  // Half of an update whose scale is 2 is the same tensors with a scale of 1.
  const AdapterContent half = content_of("half");
  CHECK(digest_of_tensors(half) == digest_of_tensors(content_of("twin")));
  CHECK(parse_lora_config(half.config()).alpha == 1);
}

TEST_CASE_METHOD(FirstFormat, "a store of format 1 takes changes, and ends up as a new store would") {
  CHECK(store.add({"sql", store.put("new"), "test", Placing::replace}).version == 4);
  store.remove("sql");
  CHECK(store.collect().size() == 3);
  CHECK(content_of("twin").hash().starts_with("3a258d0a"));

  // So a change to the tables can't go out without a way up from these.
  const Store fresh(scratch.path() / "fresh");
  CHECK(schema_of(folder) == schema_of(scratch.path() / "fresh"));
}

TEST_CASE_METHOD(FirstFormat, "the history of a name of format 1 is its versions up to the current one") {
  CHECK(store.add({"sql", store.put("new"), "test", Placing::replace}).version == 4);
  CHECK(store.roll_back("sql").version == 2);
  CHECK(store.roll_back("sql").version == 1);
}

// A limit on the size of files kills the process within a write, a page further on each time.
TEST_CASE_METHOD(FirstFormat, "a kill at any write of the migration leaves format 1 whole") {
  int killed_midway = 0;
  for (rlim_t bytes = 0;; bytes += 4096) {
    const test::TempFolder place;
    const std::filesystem::path copy = copy_into(place);
    const StoreLayout layout(copy);
    const std::string schema_before = schema_of(copy);
    const int child = fork();
    if (child == 0) {
      const rlimit tight{bytes, bytes};
      prctl(PR_SET_DUMPABLE, 0);
      std::signal(SIGXFSZ, SIG_DFL);
      setrlimit(RLIMIT_FSIZE, &tight);
      const Store migrating(copy);
      _exit(0);
    }
    waitpid(child, nullptr, 0);

    std::error_code missing;
    const uintmax_t written = file_size(layout.catalogue().concat("-wal"), missing);
    const bool migrated = layout.open_catalogue().integer("PRAGMA user_version") == kStoreFormat;
    killed_midway += !migrated && !missing && written > 0;
    REQUIRE(schema_of(copy) == (migrated ? schema_of(folder) : schema_before));
    REQUIRE(history_of(Store(copy)) == history_of(store));
    if (migrated) break;
  }
  CHECK(killed_midway >= 3);
}

TEST_CASE_METHOD(FirstFormat, "a backup of format 1 migrates neither copy") {
  const test::TempFolder place;
  const std::filesystem::path original = copy_into(place);
  back_up_store(original, place.path() / "backup");
  for (const auto& each : {original, place.path() / "backup"})
    CHECK(StoreLayout(each).open_catalogue().integer("PRAGMA user_version") == 1);
  CHECK(history_of(Store(place.path() / "backup")) == history_of(store));
}

}  // namespace
}  // namespace troupe
