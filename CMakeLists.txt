# Compiles every Triton kernel configuration ahead of time. No GPU and no CUDA toolkit are needed:
# ptxas and cuobjdump come with the triton package.
cmake_minimum_required(VERSION 4.5)
project(nacre_kernels LANGUAGES NONE)

find_package(Python3 3.14 REQUIRED COMPONENTS Interpreter)
set(NACRE_ARCHITECTURES 80 86 89 90 100 120 CACHE STRING "Compute capabilities to compile for")

file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/kernels/nacre_kernels/*.py)
set(script ${PROJECT_SOURCE_DIR}/kernels/compile_ahead.py)

enable_testing()
foreach(arch IN LISTS NACRE_ARCHITECTURES)
  set(out ${PROJECT_BINARY_DIR}/sm_${arch})
  add_custom_command(
    OUTPUT ${out}/kernels.json
    COMMAND ${CMAKE_COMMAND} -E rm -rf ${out}
    COMMAND ${CMAKE_COMMAND} -E env --unset=TRITON_INTERPRET ${Python3_EXECUTABLE} ${script} build ${arch} ${out}
    DEPENDS ${script} ${sources}
    COMMENT "Compiling the kernels for sm_${arch}"
    VERBATIM)
  add_custom_target(sm_${arch} ALL DEPENDS ${out}/kernels.json)
  add_test(NAME sm_${arch} COMMAND ${Python3_EXECUTABLE} ${script} check ${out})
endforeach()
