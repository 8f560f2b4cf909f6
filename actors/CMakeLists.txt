# Instantiating the messages' variants takes about ten seconds a file, so each folder is one unit.
set(CMAKE_UNITY_BUILD ON)
troupe_add_folders()
