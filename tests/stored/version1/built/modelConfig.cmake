# find_package(model CONFIG REQUIRED PATHS <this folder>), then link qcompile::model.
if(NOT TARGET qcompile::model)
  include(CMakeFindDependencyMacro)
  find_dependency(Threads)
  add_library(qcompile::model STATIC IMPORTED)
  set_target_properties(qcompile::model PROPERTIES
    IMPORTED_LOCATION "${CMAKE_CURRENT_LIST_DIR}/libmodel.a"
    INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_LIST_DIR}"
    INTERFACE_LINK_LIBRARIES Threads::Threads)
endif()
