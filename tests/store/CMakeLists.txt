troupe_test(store troupe_store)
