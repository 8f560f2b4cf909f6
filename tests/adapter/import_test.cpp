// From folders and files to content.

#include <sys/stat.h>
#include <zip.h>

#include "edited_adapter.h"
#include "runtime/adapter/torch_file.h"
#include "runtime/common/files.h"
#include "runtime/common/sha256.h"
#include "runtime/text/model_text.h"
#include "tests/support/files.h"

namespace troupe::test {
namespace {

using Catch::Contains;
using namespace std::string_literals;

const std::string kConfigName = "adapter_config.json";
const std::string kWeightsName = "adapter_model.safetensors";

std::string saved_file(const std::string& adapter, const std::string& name) {
  return read_file(adapter_folder("llama", adapter) / name, 1 << 20);
}

std::string hash_of(const std::string& adapter) {
  return import_adapter(adapter_folder("llama", adapter)).hash();
}

void copy_adapter(const std::string& adapter, const TempFolder& folder, const std::string& under = "") {
  for (const std::string& name : {kConfigName, kWeightsName})
    folder.write(under + name, saved_file(adapter, name));
}

std::string zip_of(const NamedFiles& entries) {
  const TempFolder folder;
  zip_t* zip = zip_open((folder.path() / "file").c_str(), ZIP_CREATE, nullptr);
  for (const auto& [name, bytes] : entries) {
    zip_file_add(zip, ("archive/" + name).c_str(), zip_source_buffer(zip, bytes.data(), bytes.size(), 0), 0);
  }
  REQUIRE(zip_close(zip) == 0);
  return read_file(folder.path() / "file", 4 << 20);
}

// A dictionary entry as torch.save writes it, for a matrix in storage "0".
std::string pickled_view(char key, char offset, char rows, char columns, char row_stride,
                         char column_stride) {
  return "\x8C\x01"s + key + "ctorch._utils\n_rebuild_tensor_v2\n((\x8C\x07storage" +
         "ctorch\nFloatStorage\n" + "\x8C\x01" + "0" + "\x8C\x03" + "cpuK\x06tQK" + offset + "K" + rows +
         "K" + columns + "\x86K" + row_stride + "K" + column_stride + "\x86\x89" +
         "ccollections\nOrderedDict\n)RtRs";
}

std::string torch_file_of(const std::string& entries) {
  const float storage[] = {0, 1, 2, 3, 4, 5};
  return zip_of({{"data.pkl", "\x80\x02}" + entries + "."},
                 {"data/0", std::string(reinterpret_cast<const char*>(storage), sizeof storage)}});
}

TEST_CASE("content is named by its bytes, and keeps binary text files") {
  const TempFolder folder;
  copy_adapter("r5", folder);
  const std::string binary = GENERATE(""s, "\xFF"s, "\0\xFE"s, "\x80\0\n"s);
  folder.write("tokenizer.model", binary);
  folder.write("optimizer.pt", "trainer state");
  const AdapterContent content = import_adapter(folder.path());
  const AdapterContent again{std::string(content.bytes())};
  CHECK(again.hash() == sha256_hex(content.bytes()));
  CHECK(again.hash() != hash_of("r5"));
  CHECK(again.text_files() == NamedFiles{{"tokenizer.model", binary}});
  CHECK(again.tensors().size() == 28);
  CHECK(std::ranges::is_permutation(adapter_text_file_names(), kTextFileNames));
}

TEST_CASE("format 1 of the store is still read and written") {
  std::string header = R"({"__metadata__":{"troupe.config":"{}","troupe.file.chat_template.jinja":"aGk=",)"
                       R"("troupe.format":"1"},"w":{"data_offsets":[0,2],"dtype":"BF16","shape":[1]}})";
  header.resize(160, ' ');
  const std::string file = "\xA0\0\0\0\0\0\0\0"s + header + "\x80\x3F";
  const AdapterContent content(file);
  CHECK(content.text_files().at("chat_template.jinja") == "hi");
  CHECK(content.tensors().at("w").floats() == std::vector<float>{1});
  CHECK(AdapterContent("{}", content.tensors(), content.text_files()).bytes() == file);

  const auto refusal = [&](const char* from, const char* to) {
    return refusal_of([&] { return AdapterContent(replaced(file, from, to)); });
  };
  CHECK_THAT(refusal(R"("1")", R"("2")"), Contains("format 2"));
  CHECK_THAT(refusal("aGk=", "a*k="), Contains("base64"));
  CHECK_THAT(refusal("chat_template", "../../../x/yz"), Contains("can't hold a file"));
  CHECK_THAT(refusal("troupe.file", "troupe.else"), Contains("unknown entry"));
  CHECK_THAT(refusal("BF16", "BOOL"), Contains("BOOL"));
  CHECK_THAT(refusal_of([] { return AdapterContent(saved_file("r1", kWeightsName)); }),
             Contains("not an imported"));
}

TEST_CASE("line ends, spacing and a byte-order mark in the config change nothing, nor does its path") {
  const TempFolder folder;
  const std::string under = "Zoë's tunes/模型 2/";
  copy_adapter("r1", folder, under);
  folder.write(under + kConfigName,
               "\xEF\xBB\xBF" + replaced(saved_file("r1", kConfigName), "\n", " \r\n\t"));
  CHECK(import_adapter(folder.path() / under).hash() == hash_of("r1"));
}

TEST_CASE("a link is followed only within the adapter's folder or its hub cache") {
  const TempFolder root;
  const std::filesystem::path folder = root.path() / "models--acme--sql/snapshots/1";
  copy_adapter("r1", root, "models--acme--sql/snapshots/1/");
  const auto through_link_to = [&](const std::filesystem::path& target) {
    remove(folder / "chat_template.jinja");
    create_symlink(target, folder / "chat_template.jinja");
    return import_adapter(folder).text_files().at("chat_template.jinja");
  };
  CHECK(through_link_to(root.write(folder.string() + "/..data/template", "inside")) == "inside");
  root.write("models--acme--sql/blobs/a", "blob");
  CHECK(through_link_to("../../blobs/a") == "blob");

  create_symlink(root.write("private", "secret"), folder / "../../blobs/b");
  for (const char* target : {"../../../private", "../../blobs/b", "../../../absent", "chat_template.jinja"})
    CHECK_THROWS_WITH(through_link_to(target), Contains("chat_template.jinja is a link to no file"));
}

TEST_CASE("a pipe, and a file past its limit, are refused without being read") {
  const TempFolder folder;
  copy_adapter("r1", folder);
  const auto refusal = [&] { return refusal_of([&] { import_adapter(folder.path()); }); };
  const auto [name, limit] = GENERATE(table<std::string, size_t>({{kConfigName, kMaxConfigBytes},
                                                                  {kWeightsName, kMaxContentBytes},
                                                                  {"tokenizer.json", kMaxAdapterTextBytes}}));
  resize_file(folder.write(name, ""), limit + 1);
  CHECK_THAT(refusal(), Contains(name) && Contains(fmt::format("the limit is {}", limit)));
  remove(folder.path() / name);
  REQUIRE(mkfifo((folder.path() / name).c_str(), 0600) == 0);
  CHECK_THAT(refusal(), Contains(name) && Contains("not a regular file"));
}

TEST_CASE("a trainer's output folder stands for the adapter in it") {
  const TempFolder folder;
  copy_adapter("r1", folder, "checkpoint-900/");
  CHECK(import_adapter(folder.path()).hash() == hash_of("r1"));
  copy_adapter("r5", folder, "checkpoint-1000/");
  CHECK(import_adapter(folder.path()).hash() == hash_of("r5"));
  copy_adapter("r16", folder, "policy/");
  CHECK_THAT(refusal_of([&] { import_adapter(folder.path()); }), Contains("several") && Contains("policy"));
  copy_adapter("regex", folder);
  CHECK(import_adapter(folder.path()).hash() == hash_of("regex"));
}

TEST_CASE("an adapter in a subfolder takes the tokenizer above it") {
  const TempFolder folder;
  copy_adapter("r1", folder, "sql/");
  folder.write("chat_template.jinja", "above");
  CHECK(import_adapter(folder.path()).text_files() == NamedFiles{{"chat_template.jinja", "above"}});
}

TEST_CASE("a missing or damaged file is refused by name") {
  const TempFolder folder;
  const auto refusal = [&] { return refusal_of([&] { import_adapter(folder.path()); }); };
  CHECK_THROWS_WITH(import_adapter(folder.path() / "absent"), Contains("no folder"));
  CHECK_THAT(refusal(), Contains("no adapter_config.json"));
  folder.write(kConfigName, "{\"r\": ");
  CHECK_THAT(refusal(), Contains(kConfigName) && Contains("not valid JSON"));
  folder.write(kConfigName, R"({"peft_type": "IA3"})");
  CHECK_THAT(refusal(), Contains("IA3"));
  folder.write(kConfigName, saved_file("r1", kConfigName));
  CHECK_THAT(refusal(), Contains("no " + kWeightsName));
  folder.write("adapter_model.pt", "");
  CHECK_THAT(refusal(), Contains("torchtune"));
  for (const auto& [adapter, name] :
       {std::pair("pickle", "adapter_model.bin"s), std::pair("r1", kWeightsName)}) {
    const std::string whole = saved_file(adapter, name);
    for (const size_t size : {size_t{0}, size_t{100}, whole.size() - 30}) {
      folder.write(name, whole.substr(0, size));
      CHECK_THAT(refusal(), Contains(name) && Contains("truncated"));
    }
    folder.write(name, "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n");
    CHECK_THAT(refusal(), Contains(name) && Contains("git lfs pull"));
  }
}

TEST_CASE("a PyTorch file's tensors may be transposed views of one storage") {
  const TorchFile file =
      read_torch_file(torch_file_of(pickled_view('t', 0, 3, 2, 1, 3) + pickled_view('s', 1, 2, 2, 3, 1) +
                                    pickled_view('r', 2, 2, 2, 2, 1)),
                      "file");
  CHECK(file.tensors.at("r").floats() == std::vector<float>{2, 3, 4, 5});
  CHECK(file.tensors.at("t").floats() == std::vector<float>{0, 3, 1, 4, 2, 5});
  CHECK(file.tensors.at("s").floats() == std::vector<float>{1, 2, 4, 5});
}

TEST_CASE("a PyTorch file with anything but tensors is refused") {
  const auto refusal = [](const std::string& file) {
    return refusal_of([&] { read_torch_file(file, "file"); });
  };
  CHECK_THAT(refusal(torch_file_of("\x8C\x01xcargparse\nNamespace\n)Rs")), Contains("argparse.Namespace"));
  CHECK_THAT(refusal(torch_file_of(replaced(pickled_view('t', 0, 1, 1, 1, 1), "Float", "Long"))),
             Contains("LongStorage"));
  CHECK_THAT(refusal(torch_file_of("\x8C\x01xK\x01s")), Contains("x is not a tensor"));
  CHECK_THAT(refusal(torch_file_of(pickled_view('t', 1, 2, 3, 3, 1))), Contains("larger than its storage"));
  CHECK_THAT(refusal(torch_file_of(pickled_view('t', 0, 100, 100, 0, 0))),
             Contains("larger than its storage"));
  CHECK_THAT(refusal(zip_of({{"data.pkl", std::string(1 << 20, '(')}})), Contains("unpacks to"));
  CHECK_THAT(refusal("\x80\x02\x8A\x0A"), Contains("before 1.6"));
}

TEST_CASE("a PyTorch file is limited in its directory and in what it unpacks to") {
  const auto refusal = [](const std::string& file, size_t max_bytes = kMaxContentBytes) {
    return refusal_of([&] { read_torch_file(file, "file", max_bytes); });
  };
  NamedFiles entries;
  for (char letter = 'a'; letter <= 'z'; ++letter) entries[std::string(50'000, letter)];
  CHECK_THAT(refusal(zip_of(entries)), Contains("directory of over 1 MiB"));

  const std::string file = saved_file("pickle", "adapter_model.bin");
  CHECK_THAT(refusal(file + replaced("xxxx", "x", file.substr(file.size() - 22))),
             Contains("several directories"));
  CHECK_THAT(refusal(file, 4000), Contains("more than the 4000 bytes"));
}

}  // namespace
}  // namespace troupe::test
