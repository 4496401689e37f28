# Sets LOWP_ICPX: the icpx that was named or is on PATH, else conda-forge's, fetched into the
# user's cache.
find_program(LOWP_ICPX icpx HINTS ENV CMPLR_ROOT PATH_SUFFIXES bin DOC "Intel's DPC++ compiler")

if(NOT LOWP_ICPX)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/conda_env.py" icpx
    OUTPUT_VARIABLE icpx_prefix OUTPUT_STRIP_TRAILING_WHITESPACE
    RESULT_VARIABLE fetch_status)
  if(NOT fetch_status EQUAL 0)
    message(FATAL_ERROR "No icpx is on PATH, and fetching conda-forge's failed. "
                        "Install Intel's DPC++ compiler, or install lowp_sycl from a wheel.")
  endif()
  set(LOWP_ICPX "${icpx_prefix}/bin/icpx")
endif()
message(STATUS "Compiling kernels with ${LOWP_ICPX}")
