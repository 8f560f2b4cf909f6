troupe_test(model troupe_model)
