# Builds and tests the C runtime on its own. `qcompile build` does not need CMake.
cmake_minimum_required(VERSION 3.16)
project(qcompile_runtime C)

set(CMAKE_C_STANDARD 11)
set(QCOMPILE_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")

find_package(Threads REQUIRED)
add_compile_options(-Wall -Wextra -Wpedantic -Werror)
if(QCOMPILE_SANITIZE)
  add_compile_options(-fsanitize=${QCOMPILE_SANITIZE} -fno-sanitize-recover=all -g)
  add_link_options(-fsanitize=${QCOMPILE_SANITIZE})
endif()

file(GLOB sources CONFIGURE_DEPENDS runtime/src/*.c)
add_library(qcompile_runtime STATIC ${sources} runtime/ports/linux.c runtime/ports/posix.c)
target_include_directories(qcompile_runtime PUBLIC runtime/include runtime/src)
target_link_libraries(qcompile_runtime PUBLIC Threads::Threads)

add_library(test_model OBJECT tests/runtime/model.c)
target_link_libraries(test_model PUBLIC qcompile_runtime)

add_executable(runtime_test tests/runtime/runtime_test.c)
target_link_libraries(runtime_test PRIVATE test_model)
target_link_options(runtime_test PRIVATE LINKER:--wrap=malloc,--wrap=calloc,--wrap=mmap)

add_executable(run runtime/tools/run.c)
target_compile_definitions(run PRIVATE QC_MODEL=test_model)
target_link_libraries(run PRIVATE test_model)

enable_testing()
foreach(case describes computes pads expands refuses allocates_once borrows_memory instances sleeps)
  add_test(NAME ${case} COMMAND runtime_test ${case})
endforeach()
if(NOT QCOMPILE_SANITIZE STREQUAL "thread")  # which cannot follow threads across a fork
  add_test(NAME forks COMMAND runtime_test forks)
endif()
add_test(NAME times_itself COMMAND run --threads 2 --profile --time 0.01)
