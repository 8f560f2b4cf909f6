troupe_test(calls troupe_calls)
