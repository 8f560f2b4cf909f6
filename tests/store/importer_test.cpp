#include "runtime/store/importer.h"

#include <fcntl.h>

#include <catch2/catch.hpp>
#include <future>
#include <thread>

#include "runtime/common/error.h"
#include "runtime/common/files.h"
#include "tests/support/files.h"

namespace troupe {
namespace {

using Catch::Contains;
using std::filesystem::path;

// An adapter inside the allowed folder, and one outside it whose path begins the same.
struct Folders {
  Folders() {
    for (const path& copy : {inside, outside}) {
      create_directories(copy);
      std::filesystem::copy(test::source_path("tests/data/adapters/llama/r1"), copy);
    }
  }

  Imported over_http(const path& source) const { return importer.import_source(source, {.confined = true}); }

  test::TempFolder root;
  path allowed = root.path() / "my tünes";
  path inside = allowed / "acme/sql";
  path outside = root.path() / "my tünes-private/sql";
  Importer importer{read_architecture(test::source_path("tests/data/models/llama")),
                    {{allowed}, root.path() / "scratch", "--adapter-dir"}};
};

TEST_CASE_METHOD(Folders, "a folder and its upload are the same content") {
  std::map<std::string, SharedBytes> files;
  for (const auto& entry : std::filesystem::directory_iterator(outside)) {
    files[entry.path().filename()] = share_file(entry);
  }
  const std::string content = importer.import_source(outside, {}).content.hash();
  CHECK((importer.import_files(files).content.hash() == content));
  CHECK((over_http(inside).content.hash() == content));
  CHECK(is_empty(root.path() / "scratch"));

  files["../escape"] = SharedBytes("text");
  CHECK_THROWS_WITH(importer.import_files(files), Contains("can't name a file"));
}

TEST_CASE_METHOD(Folders, "HTTP can't leave adapter_dirs") {
  create_directory_symlink(outside, allowed / "link");
  create_directories(allowed / "run");
  create_directory_symlink(outside, allowed / "run/checkpoint-1");
  create_directories(allowed / "files");
  for (const auto& entry : std::filesystem::directory_iterator(outside)) {
    create_symlink(entry, allowed / "files" / entry.path().filename());
  }
  for (const path& source :
       {outside, root.path() / "missing", allowed / "../my tünes-private/sql", allowed / "link",
        allowed / "missing/../link", allowed / "link/..", path("../my tünes-private/sql"), path("link")}) {
    CAPTURE(source);
    CHECK_THROWS_WITH(over_http(source), Contains("lies outside") && Contains("--adapter-dir"));
  }
  CHECK_THROWS_WITH(over_http(allowed / "run"), Contains("has no adapter_config.json"));
  CHECK_THROWS_WITH(over_http(allowed / "files"), Contains("link to no file in the adapter's folder"));

  create_directory_symlink(inside, allowed / "latest");
  CHECK(over_http(allowed / "latest").source == canonical(inside));
  CHECK(over_http("acme/sql").source == canonical(inside));
}

TEST_CASE_METHOD(Folders, "a link that comes and goes during an import leads nowhere") {
  root.write("my tünes/acme/sql/chat_template.jinja", "its own template");
  root.write("my tünes-private/sql/chat_template.jinja", "a private template");
  const path swapped = GENERATE("sql/chat_template.jinja", "sql");
  const path genuine = inside.parent_path() / swapped;
  const path link = allowed / "link";
  create_symlink(outside.parent_path() / swapped, link);
  const auto swap = [&] {
    return renameat2(AT_FDCWD, genuine.c_str(), AT_FDCWD, link.c_str(), RENAME_EXCHANGE);
  };
  const std::string content = over_http(inside).content.hash();
  REQUIRE(swap() == 0);
  REQUIRE_THROWS_AS(over_http(inside), Error);

  const std::jthread swapper([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) swap();
  });
  for (int attempt = 0; attempt < 1000; ++attempt) {
    try {
      if (over_http(inside).content.hash() != content) FAIL("a file outside the folder was read");
    } catch (const Error&) {
      continue;
    }
  }
}

TEST_CASE_METHOD(Folders, "a subfolder of adapter_dirs is found by its name") {
  CHECK(importer.find_by_name("acme/sql") == inside.string());
  for (const std::string& name : {outside.string(), std::string("../my tünes-private/sql"), std::string("."),
                                  std::string("sql"), std::string(), std::string(5000, 'a')}) {
    CHECK_FALSE(importer.find_by_name(name));
  }
}

TEST_CASE_METHOD(Folders, "an adapter or a blend too large for the head's memory is refused") {
  const Importer small{read_architecture(test::source_path("tests/data/models/llama")), {.max_bytes = 5000}};
  CHECK_THROWS_WITH(small.import_source(inside, {}), Contains("the limit is 5000"));
  CHECK_NOTHROW(small.begin_blend(2500));
  CHECK_THROWS_WITH(small.begin_blend(2501), Contains("the limit is 2500"));
}

TEST_CASE_METHOD(Folders, "large imports take turns, and small ones pass them") {
  const Importer tight{read_architecture(test::source_path("tests/data/models/llama")),
                       {.max_bytes = 8 * file_size(inside / "adapter_model.safetensors")}};
  const auto import_elsewhere = [&](const path& folder) {
    return std::async(std::launch::async,
                      [&, folder] { return tight.import_source(folder, {}).content.hash(); });
  };
  const path large = test::source_path("tests/data/adapters/llama/r5");
  std::optional<Imported> first = tight.import_source(large, {});
  auto second = import_elsewhere(large);
  CHECK_FALSE(import_elsewhere(inside).get().empty());
  CHECK(second.wait_for(std::chrono::milliseconds(100)) == std::future_status::timeout);
  first.reset();
  CHECK_FALSE(second.get().empty());
}

TEST_CASE_METHOD(Folders, "an adapter of another model is refused at import") {
  CHECK_THROWS_WITH(importer.import_source(test::source_path("tests/data/adapters/qwen2/r5"), {}),
                    Contains("shape"));
}

}  // namespace
}  // namespace troupe
