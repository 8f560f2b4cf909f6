set(TROUPE_HEADERS optimised)
troupe_add_folders(http)

# No request passes through the rest, which builds faster this way. -O0 would slow the whole program: of each
# template the linker keeps the first copy, and those are here.
add_compile_options($<$<CONFIG:Release>:-O1>)
troupe_add_folders(config keys host grpc node launch doctor arguments command)
