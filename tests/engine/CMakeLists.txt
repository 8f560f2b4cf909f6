find_package(rapidcheck REQUIRED)
troupe_test(engine troupe_engine rapidcheck)
