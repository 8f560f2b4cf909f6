troupe_add_folders()
troupe_test(simulation troupe_storm)
