troupe_add_folders()
troupe_test(cpu troupe_conformance troupe_cpu troupe_cpu_stand_ins)

# Containers often forbid placing memory.
add_test(NAME cpu_placement COMMAND test_cpu [placement])
set_tests_properties(cpu_placement PROPERTIES SKIP_REGULAR_EXPRESSION "skipped:")
