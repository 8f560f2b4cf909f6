#include "runtime/model/weight_format.h"

#include <algorithm>
#include <cctype>
#include <string>

#include "runtime/common/error.h"
#include "runtime/common/letter_case.h"

namespace troupe {
namespace {

// The first name of each is our own, and the rest are other servers'.
constexpr std::pair<std::string_view, Quantisation> kQuantisationNames[] = {
    {"none", Quantisation::none},
    {"nf4", Quantisation::nf4},
    {"bitsandbytes-nf4", Quantisation::nf4},
    {"fp8", Quantisation::fp8},
    {"fbgemm_fp8", Quantisation::fp8},
    {"gptq", Quantisation::gptq},
    {"gptq_marlin", Quantisation::gptq},
    {"awq", Quantisation::awq},
    {"awq_marlin", Quantisation::awq},
    {"compressed-tensors", Quantisation::compressed_tensors},
    {"modelopt", Quantisation::modelopt},
    {"modelopt_fp4", Quantisation::modelopt},
    {"modelopt_mixed", Quantisation::modelopt},
    {"mxfp4", Quantisation::mxfp4}};

}  // namespace

std::string_view name_of(Quantisation quantisation) {
  return std::ranges::find(kQuantisationNames, quantisation, [](const auto& entry) { return entry.second; })
      ->first;
}

Quantisation parse_quantisation(std::string_view name) {
  const std::string lower = ascii_lower(name);
  for (const auto& [known, quantisation] : kQuantisationNames) {
    if (known == lower) return quantisation;
  }
  refuse("unknown quantisation \"{}\": use nf4, fp8 or none; a quantised checkpoint needs no setting", name);
}

std::string_view name_of(kernels::Packing packing) {
  for (const auto& [name, known] : kPackings) {
    if (known.codes == packing.codes && known.scale_type == packing.scale_type) return name;
  }
  return "bf16";
}

}  // namespace troupe
