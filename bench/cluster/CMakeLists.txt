add_executable(bench_simulate simulate.cpp simulation.cpp)
target_link_libraries(bench_simulate PRIVATE troupe_policy fmt::fmt)
# The figures come from the full size; this keeps the program working.
add_test(NAME placement_simulation COMMAND bench_simulate --workers 50 --adapters 20000 --seconds 60)

add_executable(bench_transfer transfer.cpp)
target_link_libraries(bench_transfer PRIVATE troupe_transfer)
