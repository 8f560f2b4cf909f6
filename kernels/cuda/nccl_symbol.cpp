#include "kernels/cuda/nccl_symbol.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace troupe::kernels::cuda {

void* nccl_symbol(const char* name) {
  void* library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  void* symbol = library != nullptr ? dlsym(library, name) : nullptr;
  if (symbol == nullptr)
    throw std::runtime_error(std::string("tensor parallel on GPUs needs NCCL: ") + dlerror());
  return symbol;
}

}  // namespace troupe::kernels::cuda
