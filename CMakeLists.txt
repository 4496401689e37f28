# Builds the SPIR-V modules. There is no host code to compile.
cmake_minimum_required(VERSION 3.21)
project(lowp_sycl LANGUAGES NONE)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
include(cmake/FindIcpx.cmake)

file(GLOB sources CONFIGURE_DEPENDS sycl_src/kernels/*.cpp)
foreach(source IN LISTS sources)
  get_filename_component(stem "${source}" NAME_WE)
  set(modules "${CMAKE_BINARY_DIR}/spirv/${stem}")
  add_custom_command(
    OUTPUT "${modules}/manifest.json"
    COMMAND "${Python_EXECUTABLE}" -B "${CMAKE_SOURCE_DIR}/cmake/build_modules.py"
            "${LOWP_ICPX}" "${source}" "${modules}"
    DEPENDS "${source}" cmake/build_modules.py cmake/spirv_edits.py cmake/spirv_facts.py
    DEPFILE "${modules}.d"
    COMMENT "SPIR-V modules of ${stem}.cpp"
    VERBATIM)
  add_custom_target(${stem}_modules ALL DEPENDS "${modules}/manifest.json")
  install(DIRECTORY "${modules}" DESTINATION lowp_sycl/_built/spirv)
endforeach()

install(DIRECTORY sycl_src/include DESTINATION lowp_sycl/_built)
