cmake_minimum_required(VERSION 3.24)
project(hpkern LANGUAGES CXX)

set(HPKERN_CUDA "$ENV{HPKERN_CUDA}" CACHE STRING "Build the CUDA kernels: AUTO (default), ON or OFF")
option(HPKERN_PORTABLE "Build for every processor and GPU, not only this machine's" ON)
option(HPKERN_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(HPKERN_EMULATE_CUDA "Build only the CUDA sources, for the host (tests/emulator)" OFF)

# Each operation is a folder of csrc/ with kernels.h, cpu.cpp, cuda.cu and bindings.cpp.
file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/*/cpu*.cpp)
file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/*/cuda*.cu)
file(GLOB binding_sources CONFIGURE_DEPENDS csrc/*/bindings.cpp)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
include_directories(csrc)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-psabi;-fno-math-errno;-ffp-contract=fast>")
if(HPKERN_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# The bindings are the same in every extension, so they are compiled once. Most of that time goes
# into pybind11's headers, so they are also compiled as one file.
add_library(bindings OBJECT ${binding_sources})
set_target_properties(bindings PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(bindings PUBLIC pybind11::headers Python::Module)
target_compile_options(bindings PRIVATE -O1)

function(add_extension name)
  set(entry "${CMAKE_CURRENT_BINARY_DIR}/${name}_entry.cpp")
  file(CONFIGURE OUTPUT "${entry}" CONTENT
    "#include \"common/bindings.h\"\nPYBIND11_MODULE(@name@, module) { hpkern::bind(module); }\n")
  add_library(${name}_kernels OBJECT ${ARGN})
  if(HPKERN_SANITIZE)  # tracking the scope of each inlined temporary takes minutes to compile
    target_compile_options(${name}_kernels PRIVATE -fno-sanitize-address-use-after-scope)
  endif()
  python_add_library(${name} MODULE WITH_SOABI "${entry}")
  target_compile_options(${name} PRIVATE -O1)
  target_link_libraries(${name} PRIVATE bindings ${name}_kernels)
  install(TARGETS ${name} LIBRARY DESTINATION hpkern)
endfunction()

if(HPKERN_EMULATE_CUDA)
  include(tests/emulator/emulator.cmake)
  return()
endif()

# Two OpenMP runtimes in one process crash on macOS; elsewhere torch's is shared.
if(NOT APPLE)
  find_package(OpenMP REQUIRED COMPONENTS CXX)
endif()

# One extension per instruction set, so the linker cannot hand AVX code to a baseline caller.
function(add_cpu_extension name)
  add_extension(${name} ${cpu_sources})
  target_compile_options(${name}_kernels PRIVATE ${ARGN})
  target_link_libraries(${name}_kernels PUBLIC $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
endfunction()

set(instruction_sets baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -march=x86-64-v3)
  set(avx512_flags -march=x86-64-v4)
  execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -march=native -dM -E -x c++ /dev/null
                  OUTPUT_VARIABLE this_processor ERROR_QUIET)  # the macros that it defines
  if(HPKERN_PORTABLE)
    list(APPEND instruction_sets avx2 avx512)
  elseif(this_processor MATCHES __AVX512VL__)
    set(instruction_sets avx512)
  elseif(this_processor MATCHES __AVX2__)
    set(instruction_sets avx2)
  endif()
endif()
foreach(name ${instruction_sets})
  add_cpu_extension(_cpu_${name} ${${name}_flags})
endforeach()

if(NOT HPKERN_PORTABLE AND NOT HPKERN_CUDA STREQUAL "ON")
  execute_process(COMMAND nvidia-smi --list-gpus OUTPUT_VARIABLE gpus ERROR_QUIET)
  if(NOT gpus MATCHES "GPU 0")
    return()
  endif()
  if(NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES native)
  endif()
endif()

if(NOT HPKERN_CUDA STREQUAL "OFF")
  include(CheckLanguage)
  check_language(CUDA)
  set(build_cuda ${CMAKE_CUDA_COMPILER})
  if(CMAKE_CUDA_COMPILER)
    # Asked directly, because enabling an old nvcc fails on the architectures that it does not know.
    execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE nvcc_banner)
    if(nvcc_banner MATCHES "release ([0-9.]+)" AND CMAKE_MATCH_1 VERSION_LESS 12)
      set(problem "nvcc ${CMAKE_MATCH_1} has no C++20; the CUDA kernels need nvcc 12 or later")
      if(HPKERN_CUDA STREQUAL "ON")
        message(FATAL_ERROR "${problem}")
      endif()
      message(WARNING "${problem}. They are left out, and a GPU will use the Triton kernels.")
      set(build_cuda OFF)
    endif()
  endif()
  if(build_cuda OR HPKERN_CUDA STREQUAL "ON")
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
      set(CMAKE_CUDA_ARCHITECTURES 75-virtual 80-real 90-real)  # the driver compiles for the rest
    endif()
    set(CMAKE_CUDA_RUNTIME_LIBRARY Static)  # imports without a driver
    enable_language(CUDA)
    add_extension(_cuda ${cuda_sources})
    # CMAKE_CUDA_STANDARD knows C++20 only from CMake 3.25.2.
    target_compile_options(_cuda_kernels PRIVATE -std=c++20 --expt-relaxed-constexpr -lineinfo)
  endif()
endif()
