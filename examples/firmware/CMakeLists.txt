# A whole firmware for QEMU's mps2-an386, a Cortex-M4 board. docs/platforms.md has the commands.
cmake_minimum_required(VERSION 3.16)
set(CMAKE_SYSTEM_NAME Generic)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
project(firmware C)

find_package(model CONFIG REQUIRED)
add_executable(firmware.elf main.c board.c)
target_compile_options(firmware.elf PRIVATE -Os -ffreestanding)
target_link_options(firmware.elf PRIVATE
  -Os -nostartfiles -Wl,--gc-sections -Wl,-e,reset -Wl,-T,${CMAKE_CURRENT_SOURCE_DIR}/board.ld)
target_link_libraries(firmware.elf PRIVATE qcompile::model)
