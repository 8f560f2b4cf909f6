#include "runtime/model/bit_fields.h"

#include <algorithm>
#include <cstring>

namespace troupe {
namespace {

template <int kBits>
void read_fields(const BitFields fields, RowRun rows, size_t first_column, size_t columns, uint8_t* out) {
  constexpr size_t kInWord = 32 / kBits;
  const auto word_at = [&](size_t row, size_t column) {
    uint32_t word = 0;
    std::memcpy(&word,
                fields.words.data() + (row * fields.row_step + column * fields.column_step) * sizeof word,
                sizeof word);
    return word + fields.added;
  };
  const auto field = [&](uint32_t word, size_t index) {
    return static_cast<uint8_t>(word >> fields.places[index] * kBits & ((1 << kBits) - 1));
  };
  // A file that lies by columns is read a few of them at a time, which the cache can hold.
  const size_t tile = fields.column_step > fields.row_step ? 8 : columns;
  for (size_t start = 0; start < columns; start += tile) {
    const size_t end = std::min(start + tile, columns);
    for (size_t i = 0; i < rows.count; ++i) {
      uint8_t* to = out + i * columns;
      const size_t row = rows[i];
      for (size_t column = start; fields.along_rows && column < end; ++column)
        to[column] = field(word_at(row / kInWord, first_column + column), row % kInWord);
      for (size_t column = start; !fields.along_rows && column < end; column += kInWord) {
        const uint32_t word = word_at(row, (first_column + column) / kInWord);
        for (size_t k = 0; k < kInWord; ++k) to[column + k] = field(word, k);
      }
    }
  }
}

}  // namespace

void BitFields::read(RowRun rows, size_t first_column, size_t columns, uint8_t* out) const {
  (bits == 4 ? read_fields<4> : read_fields<8>)(*this, rows, first_column, columns, out);
}

}  // namespace troupe
