find_package(Boost 1.81 REQUIRED)
troupe_test(actors troupe_node troupe_system troupe_front troupe_keys Boost::headers)
