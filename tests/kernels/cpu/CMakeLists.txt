troupe_test(cpu troupe_conformance troupe_cpu)
