# Builds each library from source, for a system that lacks it. build_NAME defines deps::NAME.
include(${CMAKE_CURRENT_LIST_DIR}/download.cmake)

# These sdists carry the libraries unchanged.
set(helics helics helics-3.6.1.tar.gz
    b954a695251b9986c5ae508ae68e75330017d3d60685ce8b4566ab00e06cece3)
set(numpy numpy numpy-2.3.0.tar.gz
    581f87f9e9e9db2cba2141400e160e9dd644ee248788d6f90636eeb8fd9260a6)
set(liburing liburing liburing-2024.5.3.tar.gz
    e20420187e913d219109eccc15dcf014291da668c8b2ae9f44ccac043e6de270)
set(python_rapidjson python-rapidjson python_rapidjson-1.26.tar.gz
    db95af0b5ed5f89d4f91480477a0ea8c7646283e489dd9046e28503e85e08f98)
set(python_xxhash xxhash xxhash-4.1.0.tar.gz
    c9b288e4c1f5dae54417bc8a05e6f6daf505783d916b4783f4dd2f2e7d5db486)
set(cmeel_yaml_cpp cmeel-yaml-cpp cmeel_yaml_cpp-0.8.0.tar.gz
    ac4d6f6fda2cda2c44bc3394fba84ca2f2e372808bd1ee4dc859dd8eaeeeba0d)
set(third_party_headers ${PROJECT_BINARY_DIR}/third_party/include)

# Static, and so hidden from other modules of the process, which may hold another release.
function(third_party_library name headers)
  if(ARGN)
    add_library(third_party_${name} STATIC ${ARGN})
    set_target_properties(third_party_${name} PROPERTIES UNITY_BUILD OFF EXPORT_COMPILE_COMMANDS OFF
                          C_VISIBILITY_PRESET hidden CXX_VISIBILITY_PRESET hidden)
    target_compile_options(third_party_${name} PRIVATE -w)
    target_include_directories(third_party_${name} SYSTEM PUBLIC ${headers})
  else()
    add_library(third_party_${name} INTERFACE)
    target_include_directories(third_party_${name} SYSTEM INTERFACE ${headers})
  endif()
  add_library(deps::${name} ALIAS third_party_${name})
endfunction()

function(build_cli11)
  unpack(root ${helics} helics-src/ThirdParty/helics/external/CLI11)
  configure_file(${root}/CLI11.hpp ${third_party_headers}/CLI/CLI.hpp COPYONLY)
  third_party_library(cli11 ${third_party_headers})
endfunction()

function(build_fmt)
  unpack(root ${helics} helics-src/ThirdParty/fmtlib)
  third_party_library(fmt ${root}/include ${root}/src/format.cc)
endfunction()

function(build_json)
  unpack(root ${helics} helics-src/ThirdParty/networking/ThirdParty/nlohmann_json/single_include)
  third_party_library(json ${root})
endfunction()

function(build_gtest)
  unpack(root ${helics} helics-src/ThirdParty/googletest/googletest)
  third_party_library(gtest ${root}/include ${root}/src/gtest-all.cc ${root}/src/gtest_main.cc)
  target_include_directories(third_party_gtest PRIVATE ${root})
  target_link_libraries(third_party_gtest PUBLIC Threads::Threads)
endfunction()

function(build_hwy)
  unpack(root ${numpy} numpy/_core/src/highway)
  third_party_library(hwy ${root} ${root}/hwy/abort.cc ${root}/hwy/per_target.cc
                      ${root}/hwy/targets.cc)
  target_compile_definitions(third_party_hwy PUBLIC HWY_STATIC_DEFINE)
endfunction()

function(build_rapidjson)
  unpack(root ${python_rapidjson} rapidjson/include)
  third_party_library(rapidjson ${root})
endfunction()

function(build_uring)
  unpack(root ${liburing} libs/liburing/src)
  # liburing's own script for these two headers needs make.
  file(CONFIGURE OUTPUT ${root}/include/liburing/io_uring_version.h CONTENT "")
  file(CONFIGURE OUTPUT ${root}/include/liburing/compat.h CONTENT [[
#pragma once
#include <stdint.h>
#define UAPI_LINUX_IO_URING_H_SKIP_LINUX_TIME_TYPES_H 1
#if __has_include(<linux/time_types.h>)
#include <linux/time_types.h>
#else
struct __kernel_timespec { int64_t tv_sec, tv_nsec; };
#endif
#if __has_include(<linux/openat2.h>)
#include <linux/openat2.h>
#else
struct open_how { uint64_t flags, mode, resolve; };
#endif
]])
  third_party_library(uring ${root}/include ${root}/queue.c ${root}/register.c ${root}/setup.c
                      ${root}/syscall.c)
  target_compile_definitions(third_party_uring PRIVATE _GNU_SOURCE LIBURING_INTERNAL)
endfunction()

function(build_xxhash)
  unpack(root ${python_xxhash} deps/xxhash)
  third_party_library(xxhash ${root} ${root}/xxhash.c)
  if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
    target_sources(third_party_xxhash PRIVATE ${root}/xxh_x86dispatch.c)
    target_compile_definitions(third_party_xxhash INTERFACE OVERSPILL_XXHASH_DISPATCH)
  endif()
endfunction()

function(build_yaml)
  unpack(root ${cmeel_yaml_cpp} yaml-cpp)
  file(GLOB sources ${root}/src/*.cpp)
  third_party_library(yaml ${root}/include ${sources})
  target_compile_definitions(third_party_yaml PUBLIC YAML_CPP_STATIC_DEFINE)
  # yaml-cpp 0.8 counts on getting this header through others, which GCC 15 stopped.
  target_compile_options(third_party_yaml PRIVATE "SHELL:-include cstdint")
  set_target_properties(third_party_yaml PROPERTIES UNITY_BUILD ON)
endfunction()
