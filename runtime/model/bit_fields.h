#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace troupe {

// Rows first, first + step and so on.
struct RowRun {
  size_t first = 0;
  size_t step = 1;
  size_t count = 0;

  size_t operator[](size_t index) const { return first + index * step; }
};

// A matrix of 4-bit or 8-bit numbers in 32-bit words, however a tool lays those out.
struct BitFields {
  std::string_view words;
  int bits = 4;
  bool along_rows = false;  // a word's fields belong to consecutive rows, not to consecutive columns
  // In words, from one word's rows or columns to the next one's.
  size_t row_step = 1;
  size_t column_step = 1;
  std::array<uint8_t, 8> places = {0, 1, 2, 3, 4, 5, 6, 7};  // in its word, of each of those rows or columns
  uint32_t added = 0;                                        // to each word

  // Row-major, with a byte for each. Where a word has several columns, the range is whole words.
  void read(RowRun rows, size_t first_column, size_t columns, uint8_t* out) const;
};

}  // namespace troupe
