// How the store's start-up, look-up and listing grow with the number of names.

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <random>

#include "runtime/common/sha256.h"
#include "runtime/store/disk.h"
#include "runtime/store/layout.h"
#include "runtime/store/store.h"

namespace troupe {
namespace {

std::string name_of(size_t number) { return "tenant/" + sha256_hex(std::to_string(number)).substr(0, 16); }

// In one transaction and with no files, which nothing measured here reads: Store::add would sync each name.
void fill_catalogue(const std::filesystem::path& folder, int names) {
  Database catalogue = StoreLayout(folder).open_catalogue();
  Transaction transaction(catalogue);
  for (int number = 0; number < names; ++number) {
    const std::string name = name_of(number);
    const std::string content = sha256_hex(name);
    catalogue.run("INSERT INTO contents (hash, bytes) VALUES (?, 14000000)", content);
    catalogue.run("INSERT INTO versions VALUES (?1, 1, ?2, 's3://tunes/' || ?1, 14000000, 0)", name, content);
    catalogue.run("INSERT INTO names VALUES (?, 1)", name);
  }
  transaction.commit();
}

// The median, in microseconds. `work` gets a random one of the names.
template <class Work>
double median_time(int runs, int names, Work work) {
  std::mt19937 random(1);
  std::vector<double> times;
  for (int run = 0; run < runs; ++run) {
    const std::string name = name_of(random() % names);
    const auto start = std::chrono::steady_clock::now();
    work(name);
    times.push_back(
        std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count());
  }
  std::ranges::sort(times);
  return times[runs / 2];
}

void measure(int names) {
  const ScratchFolder folder(std::filesystem::temp_directory_path());
  fill_catalogue(folder.path(), names);
  const double start_up =
      median_time(101, names, [&](const std::string&) { Store(folder.path()).collect(); });
  const Store store(folder.path());
  const double look_up = median_time(5001, names, [&](const std::string& name) { store.find(name).value(); });
  const double page = median_time(501, names, [&](const std::string& name) { store.list(name, 100); });
  fmt::print("{:>7} {:>12.0f} {:>11.1f} {:>15.0f}\n", names, start_up, look_up, page);
}

}  // namespace
}  // namespace troupe

int main() {
  fmt::print("  names  start-up µs  look-up µs  page of 100 µs\n");
  for (const int names : {10'000, 100'000}) troupe::measure(names);
}
