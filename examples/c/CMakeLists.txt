# cmake -S examples/c -B classify -Dmodel_DIR=/path/to/BUILD && cmake --build classify
cmake_minimum_required(VERSION 3.16)
project(classify C)

find_package(model CONFIG REQUIRED)
add_executable(classify classify.c)
target_link_libraries(classify PRIVATE qcompile::model)
