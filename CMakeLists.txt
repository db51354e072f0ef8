cmake_minimum_required(VERSION 3.25)

# The version stands only in pyproject.toml. CMake's own has no room for a suffix such as "rc1".
file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "([0-9]+\\.[0-9]+\\.[0-9]+)[^\"]*" OVERSPILL_VERSION "${version_line}")
project(overspill VERSION ${CMAKE_MATCH_1} LANGUAGES NONE) # dependencies.cmake finds the compiler
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS pyproject.toml)

option(OVERSPILL_PYTHON "Build the Python module" OFF)
option(OVERSPILL_TESTS "Build the C++ tests" OFF)
option(OVERSPILL_PORTABLE "Need no library of this system but glibc and libgcc" OFF)
# Most of a file's time goes on the templates that its neighbours also use, so a folder compiles
# about three times as fast in one piece. Its files' private names must therefore differ.
option(CMAKE_UNITY_BUILD "Compile the files of a folder together" ON)
set(OVERSPILL_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize=")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
if(OVERSPILL_SANITIZE)
  add_compile_options(-fsanitize=${OVERSPILL_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${OVERSPILL_SANITIZE})
endif()

include(cmake/dependencies.cmake)

# One static library for a folder of src/. A folder links only folders above it.
function(overspill_library folder)
  file(GLOB sources CONFIGURE_DEPENDS src/${folder}/*.cc)
  add_library(overspill_${folder} STATIC ${sources})
  target_include_directories(overspill_${folder} PUBLIC include src)
  target_compile_options(overspill_${folder} PRIVATE -Wall -Wextra)
  target_link_libraries(overspill_${folder} PUBLIC ${ARGN})
  set_property(GLOBAL APPEND PROPERTY overspill_folders overspill_${folder})
endfunction()

overspill_library(base deps::fmt deps::rapidjson deps::xxhash Threads::Threads ${CMAKE_DL_LIBS})
overspill_library(io overspill_base deps::uring)
overspill_library(handle overspill_io)
overspill_library(store overspill_io)
overspill_library(optim overspill_base deps::hwy)
overspill_library(config overspill_io overspill_optim deps::json deps::yaml)
overspill_library(ranks overspill_base deps::json)
overspill_library(engine overspill_store overspill_optim)
overspill_library(checkpoint overspill_engine deps::json)
overspill_library(bench overspill_store)
overspill_library(advice overspill_bench overspill_config)
overspill_library(dlio overspill_config overspill_store)
# The kernels say where they fuse a multiply and an add; the compiler must not add more.
target_compile_options(overspill_optim PRIVATE -ffp-contract=off)
# Highway includes this file again for each instruction set.
set_source_files_properties(src/optim/kernels.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# The readers of the config's sections use the same private names, so they share only headers.
set_target_properties(overspill_config PROPERTIES UNITY_BUILD OFF)
if(CMAKE_UNITY_BUILD)
  target_precompile_headers(overspill_config PRIVATE <algorithm> <cmath> <filesystem> <functional>
                            <map> <optional> <vector> <fmt/format.h>)
endif()

# For the binaries that a wheel takes to other machines.
add_library(portable INTERFACE)
# What they hold must not stand in for another module's copy, or be replaced by it.
target_link_options(portable INTERFACE LINKER:--exclude-libs,ALL)
if(OVERSPILL_PORTABLE)
  target_link_options(portable INTERFACE -static-libstdc++)
else()
  add_library(older_libstdcxx STATIC cmake/older_libstdcxx.cc)
  target_link_libraries(portable INTERFACE $<LINK_LIBRARY:WHOLE_ARCHIVE,older_libstdcxx>)
endif()

add_subdirectory(src/cli)

add_executable(mock_drives EXCLUDE_FROM_ALL benchmarks/mock_drives.cc)
target_include_directories(mock_drives PRIVATE tests/cpp)
target_link_libraries(mock_drives PRIVATE overspill_engine)

add_subdirectory(tests/cpp/simulator EXCLUDE_FROM_ALL)

if(OVERSPILL_PYTHON)
  add_subdirectory(src/bindings)
endif()
include(cmake/install.cmake)
if(SKBUILD)
  include(cmake/wheel.cmake)
endif()
if(OVERSPILL_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
