troupe_test(transfer troupe_transfer)
