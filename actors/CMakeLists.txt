# Actors only pass messages on, and their variants take much longer to build at -O2.
add_compile_options($<$<CONFIG:Release>:-O1>)
set(TROUPE_HEADERS optimised)
troupe_add_folders()
