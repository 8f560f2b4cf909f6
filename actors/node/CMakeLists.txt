troupe_library(node PUBLIC troupe_client troupe_engine troupe_system troupe_text
                    PRIVATE troupe_deputy troupe_front troupe_head troupe_worker)
target_compile_definitions(troupe_node PRIVATE TROUPE_VERSION="${PROJECT_VERSION}")
