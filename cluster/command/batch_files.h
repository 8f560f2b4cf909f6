#pragma once

// A batch's input and output, in the format of OpenAI's batch files.

#include <unordered_set>

#include "runtime/common/files.h"
#include "runtime/common/json.h"

namespace troupe {

struct BatchLine {
  size_t number = 0;  // from 1
  std::string_view text;
  std::string id;                  // the same for the same request, however its file is saved
  std::string custom_id = "null";  // as JSON
  std::string fault;               // why it can't be sent, or empty
  std::string url;
  std::string model;
  std::vector<size_t> prefix;  // a hash of each block of its prompt

  // A failure's `error`, as JSON.
  std::string error(const std::string& code, const std::string& message) const;
  std::string body() const;
};

// Every line that is not blank, sorted by adapter and then by prefix.
std::vector<BatchLine> read_batch(std::string_view text, const std::string& file_name);

// It holds one line for each line of the input that has ended, and is all that a later run needs to go on.
class BatchOutput {
 public:
  // Keeps the answers that the file has, and drops its failures, which are tried again. Refuses a file that
  // has anything else, or that another batch is writing.
  BatchOutput(const std::filesystem::path& path, const std::vector<BatchLine>& lines);

  bool has(const BatchLine& line) const { return answered_.contains(line.id); }
  // `response` and `error` are JSON.
  void add(const BatchLine& line, std::string_view response, std::string_view error = "null");
  void sync() const;

 private:
  void open(const std::filesystem::path& path, int flags);
  void write(std::string_view bytes) const;
  void take_up(const std::vector<BatchLine>& lines);

  std::filesystem::path path_;
  Descriptor file_;
  std::unordered_set<std::string> answered_;  // by earlier runs
};

}  // namespace troupe
