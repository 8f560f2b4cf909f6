troupe_fuzzers(text troupe_text troupe_jinja)
