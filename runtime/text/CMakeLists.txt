troupe_add_folders()
troupe_library(text PUBLIC troupe_common PRIVATE troupe_jinja troupe_tokenizer)
