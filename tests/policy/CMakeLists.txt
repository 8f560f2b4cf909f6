troupe_test(policy troupe_policy)
