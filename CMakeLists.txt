# For FetchContent and add_subdirectory. One file of your program defines TRAINKIT_IMPLEMENTATION.
cmake_minimum_required(VERSION 3.14)
project(trainkit LANGUAGES C)

find_package(Threads REQUIRED)
add_library(trainkit INTERFACE)
add_library(trainkit::trainkit ALIAS trainkit)
target_include_directories(trainkit INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(trainkit INTERFACE Threads::Threads m)
