#pragma once

namespace troupe {

// The process of one vocabulary, whose standard input is a socket to its worker. For each grammar it forks a
// process, which thus starts with the vocabulary sorted and with JSON's common rules worked out.
[[noreturn]] void serve_grammars();

}  // namespace troupe
