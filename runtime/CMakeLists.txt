set(TROUPE_HEADERS optimised)
troupe_add_folders()
