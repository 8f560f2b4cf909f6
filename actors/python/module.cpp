// troupe._native: the client's callback forms. Their results wait in a queue that Python reads when a
// descriptor says so. No thread of the client ever takes the GIL, so none can stall an interpreter that ends.

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <sys/eventfd.h>

#include <mutex>

#include "actors/python/values.h"
#include "runtime/common/descriptor.h"
#include "schema/client.capnp.h"
#include "troupe/client.h"

namespace troupe::python {
namespace {

namespace fs = std::filesystem;
using Tag = uint64_t;  // Python's number for a call

nb::object failure_to_python(const client::Failure& failure) {
  return to_python(failure, capnp::Type::from<schema::Failure>());
}

class Results {
 public:
  Results() {
    if (!signal_) throw std::system_error(errno, std::generic_category(), "eventfd");
  }

  int descriptor() const { return signal_.get(); }

  // Any thread may call it. `convert` runs later, with the GIL.
  void add(Tag tag, std::function<nb::object()> convert) {
    const std::lock_guard lock(mutex_);
    if (waiting_.empty()) eventfd_write(signal_.get(), 1);
    waiting_.emplace_back(tag, std::move(convert));
  }

  nb::list take() {
    std::unique_lock lock(mutex_);
    const auto taken = std::exchange(waiting_, {});
    lock.unlock();
    nb::list results;
    for (const auto& [tag, convert] : taken) results.append(nb::make_tuple(tag, convert()));
    return results;
  }

 private:
  const Descriptor signal_{eventfd(0, EFD_CLOEXEC)};
  std::mutex mutex_;
  std::vector<std::pair<Tag, std::function<nb::object()>>> waiting_;
};

class Link {
 public:
  explicit Link(const client::Endpoint& endpoint) {
    const nb::gil_scoped_release released;
    client_ = std::make_unique<client::Client>(client::Client(endpoint).on_behalf_of({.via = "Python"}));
  }
  ~Link() { close(); }

  Results& results() const { return *results_; }
  bool forked() const { return getpid() != process_; }

  void close() {
    // A child has none of the threads that closing waits for.
    if (forked()) std::ignore = client_.release();
    auto closing = std::move(client_);
    if (!closing) return;
    const nb::gil_scoped_release released;
    closing.reset();
  }

  const client::Client& cluster() const {
    if (forked())
      throw client::Error({client::FailureKind::invalid, "a process that was forked needs its own client"});
    if (!client_) throw client::Error({client::FailureKind::unavailable, "the client is closed"});
    return *client_;
  }

  client::Generation generate(Tag tag, const nb::dict& fields) const {
    auto request = from_python<schema::Request, client::Request>(fields);
    return cluster().generate(std::move(request), [tag, results = results_](client::Update update) {
      results->add(tag, [update = std::move(update)] {
        return to_python(update, capnp::Type::from<schema::Update>());
      });
    });
  }

  // A callback whose result looks like a last update, with a `value`.
  template <class Schema>
  auto answer(Tag tag) const {
    return [tag, results = results_](auto result) {
      results->add(tag, [result = std::move(result)]() mutable {
        nb::dict last;
        last["last"] = true;
        last["failure"] = result.ok() ? nb::none() : failure_to_python(result.failure());
        if (result.ok()) last["value"] = to_python(result.value(), capnp::Type::from<Schema>());
        return nb::object(last);
      });
    };
  }

 private:
  const pid_t process_ = getpid();
  const std::shared_ptr<Results> results_ = std::make_shared<Results>();
  std::unique_ptr<client::Client> client_;
};

client::Model model_from(nb::handle name) { return {from_python<capnp::Text, std::string>(name, "model")}; }
std::string name_from(nb::handle name) { return from_python<capnp::Text, std::string>(name, "name"); }

// Each reads its arguments before it takes the client: reading may run Python, and so let a thread close it.
void bind_questions(nb::class_<Link>& link) {
  link.def("tokenize", [](Link& self, Tag tag, nb::handle name, const nb::dict& fields) {
    auto model = model_from(name);
    auto prompt = from_python<schema::Prompt, client::Prompt>(fields);
    self.cluster().tokenize(std::move(model), std::move(prompt), false, self.answer<schema::Tokenized>(tag));
  });
  link.def("detokenize", [](Link& self, Tag tag, nb::handle name, nb::handle list, bool skip_special) {
    auto model = model_from(name);
    auto ids = from_python<int32_t, std::vector<client::TokenId>>(list, "token_ids");
    self.cluster().detokenize(std::move(model), std::move(ids), skip_special, self.answer<capnp::Text>(tag));
  });
  link.def("add_adapter", [](Link& self, Tag tag, const nb::dict& fields) {
    auto adapter = from_python<schema::NewAdapter, client::NewAdapter>(fields);
    self.cluster().add_adapter(std::move(adapter), self.answer<schema::Adapter>(tag));
  });
  link.def("roll_back_adapter", [](Link& self, Tag tag, nb::handle given, nb::handle number) {
    auto name = name_from(given);
    const int version = from_python<int32_t, int>(number, "version");
    self.cluster().roll_back_adapter(std::move(name), version, self.answer<schema::Adapter>(tag));
  });
  link.def("split_traffic", [](Link& self, Tag tag, nb::handle given, nb::handle list) {
    auto name = name_from(given);
    auto weights = from_python<schema::VersionWeight, std::vector<client::VersionWeight>>(list, "weights");
    self.cluster().split_traffic(std::move(name), std::move(weights),
                                 self.answer<schema::AdapterHistory>(tag));
  });
  link.def("remove_adapter", [](Link& self, Tag tag, nb::handle given) {
    auto name = name_from(given);
    self.cluster().remove_adapter(std::move(name), self.answer<capnp::Void>(tag));
  });
  link.def("list_adapters", [](Link& self, Tag tag, std::string after) {
    self.cluster().list_adapters({std::move(after)}, self.answer<schema::AdapterPage>(tag));
  });
  link.def("status",
           [](Link& self, Tag tag) { self.cluster().status({}, self.answer<schema::Status>(tag)); });
}

// Its type as safetensors names it, or None if no adapter can have that type; its shape; its bytes.
nb::tuple describe_array(const nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>& array) {
  constexpr nb::dlpack::dtype kHalf{static_cast<uint8_t>(nb::dlpack::dtype_code::Float), 16, 1};
  constexpr nb::dlpack::dtype kBrainFloat{static_cast<uint8_t>(nb::dlpack::dtype_code::Bfloat), 16, 1};
  nb::object type = nb::none();
  if (array.dtype() == nb::dtype<float>()) type = nb::str("F32");
  if (array.dtype() == kHalf) type = nb::str("F16");
  if (array.dtype() == kBrainFloat) type = nb::str("BF16");
  nb::list shape;
  for (size_t axis = 0; axis < array.ndim(); ++axis) shape.append(array.shape(axis));
  return nb::make_tuple(type, shape, nb::bytes(array.data(), array.nbytes()));
}

nb::object read_folder(const fs::path& folder) {
  std::vector<client::File> files;
  {
    const nb::gil_scoped_release released;
    files = client::read_adapter_folder(folder);
  }
  return to_python(files, capnp::Type::from<schema::File>());
}

void raise_in_python(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const client::Error& error) {
    const nb::object raised =
        nb::module_::import_("troupe._errors").attr("error_of")(failure_to_python(error.failure()));
    PyErr_SetObject(raised.type().ptr(), raised.ptr());
  }
}

void bind(nb::module_& module) {
  nb::set_leak_warnings(false);  // a daemon thread holds its link to the end
  nb::register_exception_translator(raise_in_python);
  module.def("describe_array", describe_array);
  module.def("read_folder", read_folder);
  nb::class_<client::Generation>(module, "Generation").def("cancel", &client::Generation::cancel);

  nb::class_<Link> link(module, "Link");
  link.def("__init__", [](Link* self, const fs::path& file) { new (self) Link(client::find_cluster(file)); });
  link.def("__init__", [](Link* self, nb::handle addresses, const fs::path& authority,
                          const fs::path& certificate, const fs::path& key) {
    new (self) Link({from_python<schema::Address, std::vector<client::Address>>(addresses, "addresses"),
                     {authority, certificate, key}});
  });
  link.def("descriptor", [](Link& self) { return self.results().descriptor(); });
  link.def("take", [](Link& self) { return self.results().take(); });
  link.def("forked", &Link::forked).def("close", &Link::close).def("generate", &Link::generate);
  bind_questions(link);
}

}  // namespace
}  // namespace troupe::python

NB_MODULE(_native, module) { troupe::python::bind(module); }
