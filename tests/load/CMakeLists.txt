troupe_test(load troupe_load troupe_adapter)
