find_package(Catch2 REQUIRED)
troupe_add_folders()
