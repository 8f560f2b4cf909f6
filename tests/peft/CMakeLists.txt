find_package(rapidcheck REQUIRED)
troupe_add_folders()
troupe_test(peft troupe_peft_harness troupe_transfer rapidcheck)
