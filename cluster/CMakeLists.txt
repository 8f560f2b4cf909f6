set(TROUPE_HEADERS optimised)
troupe_add_folders(http)

# No request passes through the rest, and unoptimised it builds in half the time.
add_compile_options(-O0)
set(TROUPE_HEADERS unoptimised)
troupe_add_folders(config keys host node launch doctor arguments command)
