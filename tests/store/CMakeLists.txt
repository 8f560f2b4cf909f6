troupe_test(store troupe_store troupe_adapter)
