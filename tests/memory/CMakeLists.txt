find_package(rapidcheck REQUIRED)
troupe_test(memory troupe_memory rapidcheck)
