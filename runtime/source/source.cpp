#include "runtime/source/source.h"

namespace troupe {

bool is_remote_source(std::string_view source) { return source.find("://") != std::string_view::npos; }

}  // namespace troupe
