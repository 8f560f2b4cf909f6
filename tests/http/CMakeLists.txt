troupe_test(http troupe_http troupe_client)
