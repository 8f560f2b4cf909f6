troupe_test(text troupe_text troupe_jinja)
