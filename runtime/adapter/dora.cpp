#include "runtime/adapter/dora.h"

#include <algorithm>
#include <cmath>
#include <future>

namespace troupe {
namespace {

constexpr int kDoraBlockRows = 64;
// A large matrix is cut into this many parts on any machine, so that the sums don't depend on its cores.
constexpr int kDoraThreads = 8;
constexpr size_t kDoraWorkForThreads = 1 << 24;

void add_update(const UpdatedMatrix& matrix, int row, float* values) {
  const size_t columns = matrix.columns;
  const float* left = &matrix.left[size_t{1} * row * matrix.rank];
  int r = 0;
  for (; r + 4 <= matrix.rank; r += 4) {
    const float* right = &matrix.right[r * columns];
    const float a = matrix.scale * left[r], b = matrix.scale * left[r + 1];
    const float c = matrix.scale * left[r + 2], d = matrix.scale * left[r + 3];
#pragma omp simd
    for (size_t i = 0; i < columns; ++i) {
      values[i] +=
          a * right[i] + b * right[columns + i] + c * right[2 * columns + i] + d * right[3 * columns + i];
    }
  }
  for (; r < matrix.rank; ++r) {
    const float* right = &matrix.right[r * columns];
    const float a = matrix.scale * left[r];
#pragma omp simd
    for (size_t i = 0; i < columns; ++i) values[i] += a * right[i];
  }
}

// What rows [first, end) add to each squared norm.
std::vector<double> sum_squares(const UpdatedMatrix& matrix, int first, int end, bool by_column) {
  const size_t columns = matrix.columns;
  std::vector<double> squares(by_column ? matrix.columns : matrix.rows);
  std::vector<kernels::Bf16> block;
  std::vector<float> values(columns);
  for (int row = first; row < end; ++row) {
    const int in_block = (row - first) % kDoraBlockRows;
    if (in_block == 0) {
      block.resize(std::min(kDoraBlockRows, end - row) * columns);
      matrix.read(row, block);
    }
    const kernels::Bf16* base = &block[in_block * columns];
#pragma omp simd
    for (size_t i = 0; i < columns; ++i) values[i] = kernels::to_float(base[i]);
    add_update(matrix, row, values.data());
    if (by_column) {
      for (size_t i = 0; i < columns; ++i) squares[i] += values[i] * values[i];
      continue;
    }
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (size_t i = 0; i < columns; ++i) sum += values[i] * values[i];
    squares[row] = sum;
  }
  return squares;
}

}  // namespace

std::vector<float> dora_gains(const UpdatedMatrix& matrix, std::span<const float> magnitudes,
                              bool by_column) {
  const bool large = size_t{1} * matrix.rows * matrix.columns * matrix.rank >= kDoraWorkForThreads;
  const int parts = large ? kDoraThreads : 1;
  std::vector<std::future<std::vector<double>>> sums(parts);
  for (int part = 0; part < parts; ++part) {
    sums[part] =
        std::async(large ? std::launch::async : std::launch::deferred, sum_squares, std::cref(matrix),
                   matrix.rows * part / parts, matrix.rows * (part + 1) / parts, by_column);
  }
  std::vector<double> squares(magnitudes.size());
  for (auto& sum : sums) std::ranges::transform(sum.get(), squares, squares.begin(), std::plus{});

  std::vector<float> gains(magnitudes.size());
  // A row of zeros, as in a padded vocabulary, gives zero whatever its gain.
  for (size_t i = 0; i < gains.size(); ++i)
    gains[i] = squares[i] > 0 ? magnitudes[i] / std::sqrt(squares[i]) : 1;
  return gains;
}

}  // namespace troupe
