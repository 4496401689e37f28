# Builds the SPIR-V modules. There is no host code to compile.
cmake_minimum_required(VERSION 3.21)
project(lowp_sycl LANGUAGES NONE)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
include(cmake/FindIcpx.cmake)

file(GLOB families CONFIGURE_DEPENDS sycl_src/kernels/*.cpp)
foreach(source IN LISTS families)
  get_filename_component(family "${source}" NAME_WE)
  set(modules "${CMAKE_BINARY_DIR}/spirv/${family}")
  add_custom_command(
    OUTPUT "${modules}/manifest.json"
    COMMAND "${Python_EXECUTABLE}" -B "${CMAKE_SOURCE_DIR}/cmake/build_modules.py"
            "${LOWP_ICPX}" "${source}" "${modules}"
    DEPENDS "${source}" cmake/build_modules.py cmake/spirv_edits.py cmake/spirv_facts.py
    DEPFILE "${modules}.d"
    COMMENT "SPIR-V modules of ${family}.cpp"
    VERBATIM)
  add_custom_target(${family}_modules ALL DEPENDS "${modules}/manifest.json")
  install(DIRECTORY "${modules}" DESTINATION lowp_sycl/_built/spirv)
endforeach()

install(DIRECTORY sycl_src/include DESTINATION lowp_sycl/_built)
