#include "runtime/adapter/pickle.h"

#include <algorithm>
#include <cstring>
#include <deque>

#include "runtime/common/error.h"

namespace troupe {
namespace {

constexpr size_t kMaxPickleSteps = 1 << 20;  // a tensor takes about 30

const std::map<std::string_view, DType> kStorageTypes = {
    {"FloatStorage", DType::f32}, {"HalfStorage", DType::f16}, {"BFloat16Storage", DType::bf16}};

// Named as in Python's pickletools.
enum class Opcode : uint8_t {
  mark = '(',
  stop = '.',
  binint = 'J',
  binint1 = 'K',
  binint2 = 'M',
  none = 'N',
  binpersid = 'Q',
  reduce = 'R',
  binunicode = 'X',
  build = 'b',
  global = 'c',
  binget = 'h',
  long_binget = 'j',
  binput = 'q',
  long_binput = 'r',
  setitem = 's',
  tuple = 't',
  setitems = 'u',
  empty_dict = '}',
  empty_tuple = ')',
  proto = 0x80,
  tuple1 = 0x85,
  tuple2 = 0x86,
  tuple3 = 0x87,
  newtrue = 0x88,
  newfalse = 0x89,
  long1 = 0x8A,
  short_binunicode = 0x8C,
  stack_global = 0x93,
  memoize = 0x94,
  frame = 0x95,
};

// Objects point at each other and are freed together, so depth and cycles do no harm.
struct Pickled {
  enum Kind { constant, integer, string, tuple, dictionary, global, storage, tensor };
  Kind kind = constant;
  int64_t number = 0;
  std::string_view text;        // of a string; a global's name
  std::vector<Pickled*> items;  // a dictionary's keys and values in turn; a storage's or tensor's arguments
};

class Unpickler {
 public:
  Unpickler(std::string_view pickle, std::string_view what) : rest_(pickle), what_(what) {}

  std::map<std::string, PickledTensor> run() {
    for (size_t steps = 0; steps < kMaxPickleSteps; ++steps) {
      const auto opcode = static_cast<Opcode>(take_number(1));
      if (opcode == Opcode::stop) return tensors_of(*pop());
      perform(opcode);
    }
    refuse("{} has a pickle of more than {} steps; save the adapter as safetensors", what_, kMaxPickleSteps);
  }

 private:
  void perform(Opcode opcode) {
    using enum Opcode;
    // clang-format off
    switch (opcode) {
      case proto: take(1); break;
      case frame: take(8); break;
      case mark: marks_.push_back(stack_.size()); break;
      case none: case newtrue: case newfalse: push({}); break;
      case binint: push({Pickled::integer, static_cast<int32_t>(take_number(4))}); break;
      case binint1: push({Pickled::integer, take_number(1)}); break;
      case binint2: push({Pickled::integer, take_number(2)}); break;
      case long1: push({Pickled::integer, take_number(take_number(1))}); break;
      case binunicode: push({Pickled::string, 0, take_name(take_number(4))}); break;
      case short_binunicode: push({Pickled::string, 0, take_name(take_number(1))}); break;
      case empty_dict: push({Pickled::dictionary}); break;
      case empty_tuple: push_tuple(0); break;
      case tuple1: push_tuple(1); break;
      case tuple2: push_tuple(2); break;
      case tuple3: push_tuple(3); break;
      case tuple: push_tuple(count_since_mark()); break;
      case setitem: set_items(2); break;
      case setitems: set_items(count_since_mark()); break;
      case binput: memo_[take_number(1)] = top(); break;
      case long_binput: memo_[take_number(4)] = top(); break;
      case memoize: memo_.emplace(memo_.size(), top()); break;
      case binget: recall(take_number(1)); break;
      case long_binget: recall(take_number(4)); break;
      case global: { const auto module = take_line(); push_global(module, take_line()); break; }
      case stack_global: { const auto names = pop(2); push_global(names[0]->text, names[1]->text); break; }
      case binpersid: push_arguments(Pickled::storage, *pop(), 5); break;
      case reduce: { const auto call = pop(2); push_result(*call[0], *call[1]); break; }
      case build: pop(); break;  // a state dictionary's version numbers
      default: reject(fmt::format("pickle opcode {:#04x}", static_cast<int>(opcode)));
    }
    // clang-format on
  }

  void push_global(std::string_view module, std::string_view name) {
    const bool known =
        (module == "collections" && name == "OrderedDict") ||
        (module == "torch._utils" && (name == "_rebuild_tensor_v2" || name == "_rebuild_parameter")) ||
        (module == "torch" && kStorageTypes.contains(name));
    if (!known) reject(fmt::format("{}.{}", module, name));
    push({Pickled::global, 0, name});
  }

  void push_result(const Pickled& function, const Pickled& arguments) {
    require(function.kind == Pickled::global && arguments.kind == Pickled::tuple);
    if (function.text == "OrderedDict") {
      require(arguments.items.empty());
      push({Pickled::dictionary});
    } else if (function.text == "_rebuild_parameter") {
      require(!arguments.items.empty());
      stack_.push_back(arguments.items[0]);
    } else {
      require(function.text == "_rebuild_tensor_v2");
      push_arguments(Pickled::tensor, arguments, 6);  // a seventh would mark it as negated or conjugated
    }
  }

  void push_arguments(Pickled::Kind kind, const Pickled& arguments, size_t count) {
    require(arguments.kind == Pickled::tuple && arguments.items.size() == count);
    push({.kind = kind, .items = arguments.items});
  }

  std::map<std::string, PickledTensor> tensors_of(const Pickled& root) const {
    if (root.kind != Pickled::dictionary) refuse("{} does not hold a dictionary of tensors", what_);
    std::map<std::string, PickledTensor> tensors;
    for (size_t i = 0; i < root.items.size(); i += 2) {
      const Pickled& key = *root.items[i];
      const Pickled& value = *root.items[i + 1];
      require(key.kind == Pickled::string && key.text != "__metadata__");  // safetensors has no such tensor
      if (value.kind != Pickled::tensor) refuse("{}: {} is not a tensor", what_, key.text);
      // A tensor is (storage, offset, shape, strides, ...), and a storage ("storage", type, name, ...).
      const Pickled& storage = *value.items[0];
      require(storage.kind == Pickled::storage && kStorageTypes.contains(storage.items[1]->text));
      PickledTensor tensor{kStorageTypes.at(storage.items[1]->text), std::string(storage.items[2]->text),
                           count_of(*value.items[1]), counts_of(*value.items[2]), counts_of(*value.items[3])};
      require(tensor.shape.size() == tensor.strides.size());
      tensors[std::string(key.text)] = std::move(tensor);
    }
    return tensors;
  }

  int64_t count_of(const Pickled& value) const {
    require(value.kind == Pickled::integer && value.number >= 0);
    return value.number;
  }
  std::vector<int64_t> counts_of(const Pickled& tuple) const {
    require(tuple.kind == Pickled::tuple && tuple.items.size() <= kMaxTensorDimensions);
    std::vector<int64_t> counts(tuple.items.size());
    std::ranges::transform(tuple.items, counts.begin(), [&](const Pickled* item) { return count_of(*item); });
    return counts;
  }

  std::string_view take(size_t size) {
    require(size <= rest_.size());
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }
  int64_t take_number(size_t size) {
    int64_t number = 0;
    require(size <= sizeof number);
    std::memcpy(&number, take(size).data(), size);
    return number;
  }
  std::string_view take_name(size_t size) {
    require(size <= kMaxTensorNameBytes);
    const std::string_view name = take(size);
    require(std::ranges::all_of(name, [](char c) { return c >= ' ' && c <= '~'; }));
    return name;
  }
  std::string_view take_line() {
    const std::string_view line = take_name(rest_.find('\n'));
    take(1);
    return line;
  }

  void push(Pickled value) { stack_.push_back(&objects_.emplace_back(std::move(value))); }
  void push_tuple(size_t count) { push({.kind = Pickled::tuple, .items = pop(count)}); }
  Pickled* top() const {
    require(!stack_.empty());
    return stack_.back();
  }
  Pickled* pop() { return pop(1)[0]; }
  std::vector<Pickled*> pop(size_t count) {
    require(count <= stack_.size());
    std::vector<Pickled*> items(stack_.end() - count, stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }
  size_t count_since_mark() {
    require(!marks_.empty() && marks_.back() <= stack_.size());
    const size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return count;
  }
  void set_items(size_t count) {
    const std::vector<Pickled*> items = pop(count);
    require(count % 2 == 0 && top()->kind == Pickled::dictionary);
    top()->items.insert(top()->items.end(), items.begin(), items.end());
  }
  void recall(int64_t index) {
    require(memo_.contains(index));
    stack_.push_back(memo_[index]);
  }

  void require(bool condition) const {
    if (!condition) refuse("{} has a damaged pickle; copy or save it again", what_);
  }
  [[noreturn]] void reject(std::string_view feature) const {
    refuse("{} uses {}, but only plain fp32, fp16 and bf16 tensors are read; save the adapter as safetensors",
           what_, feature);
  }

  std::string_view rest_;
  std::string_view what_;
  std::deque<Pickled> objects_;
  std::vector<Pickled*> stack_;
  std::vector<size_t> marks_;
  std::map<int64_t, Pickled*> memo_;  // not hashed, since the file chooses the keys
};

}  // namespace

std::map<std::string, PickledTensor> read_pickled_tensors(std::string_view pickle, std::string_view what) {
  return Unpickler(pickle, what).run();
}

}  // namespace troupe
