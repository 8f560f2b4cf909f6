troupe_test(full_disk troupe_store)
