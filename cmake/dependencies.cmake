# Defines deps::NAME for each library: the system's where that is new enough, or else one built from
# source.
include(CheckCXXSourceCompiles)
include(CheckCXXSymbolExists)
include(CheckLanguage)
include(${CMAKE_CURRENT_LIST_DIR}/third_party.cmake)

foreach(language CXX C)
  check_language(${language})
  if(NOT CMAKE_${language}_COMPILER)
    unset(CMAKE_${language}_COMPILER CACHE) # so that the next run looks again
    message(FATAL_ERROR
            "Overspill cannot be built without GCC 11 or later. Install it, as root with "
            "`apt-get install g++`, or else with `conda install -c conda-forge cxx-compiler`.")
  endif()
  enable_language(${language})
endforeach()
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
  message(FATAL_ERROR
          "Overspill needs GCC 11 or later, and ${CMAKE_CXX_COMPILER} is "
          "${CMAKE_CXX_COMPILER_VERSION}. Name a newer one in CC and CXX, or install one with "
          "`conda install -c conda-forge cxx-compiler`.")
endif()
find_package(Threads REQUIRED)

if(OVERSPILL_PYTHON)
  # The last is set if the wheel is to be tagged for the stable ABI.
  find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  if(NOT Python_FOUND)
    message(FATAL_ERROR
            "Overspill needs Python 3.10 or later with its headers. Use a Python from conda, uv or "
            "pyenv, which have them, or run `apt-get install python3-dev` as root.")
  endif()
endif()

if(NOT OVERSPILL_PORTABLE)
  find_package(CLI11 2.1 QUIET)
  find_package(fmt 9 QUIET)
  find_package(nlohmann_json 3.11 QUIET)
  find_package(PkgConfig QUIET)
  if(PKG_CONFIG_FOUND)
    pkg_check_modules(hwy QUIET IMPORTED_TARGET libhwy>=1.0.3)
    pkg_check_modules(rapidjson QUIET IMPORTED_TARGET RapidJSON>=1.1)
    pkg_check_modules(uring QUIET IMPORTED_TARGET liburing>=2.1)
    pkg_check_modules(xxhash QUIET IMPORTED_TARGET libxxhash>=0.8)
    pkg_check_modules(yaml QUIET IMPORTED_TARGET yaml-cpp>=0.7)
  endif()
  if(OVERSPILL_TESTS)
    find_package(GTest QUIET)
  endif()
endif()

# `header` tells a library that the compiler can use from one that only CMake sees, as where conda's
# compiler runs on a system that has the package.
function(provide name system_target header)
  if(TARGET ${system_target})
    set(CMAKE_REQUIRED_LIBRARIES ${system_target})
    set(CMAKE_REQUIRED_QUIET ON)
    check_cxx_source_compiles("#if !__has_include(<${header}>)\n#error\n#endif\nint main() {}"
                              HAVE_SYSTEM_${name})
  endif()
  if(TARGET ${system_target} AND HAVE_SYSTEM_${name})
    add_library(deps::${name} INTERFACE IMPORTED GLOBAL)
    target_link_libraries(deps::${name} INTERFACE ${system_target})
  else()
    message(STATUS "Building ${name} from source")
    cmake_language(CALL build_${name})
  endif()
endfunction()

provide(cli11 CLI11::CLI11 CLI/CLI.hpp)
provide(fmt fmt::fmt fmt/format.h)
provide(hwy PkgConfig::hwy hwy/highway.h)
provide(json nlohmann_json::nlohmann_json nlohmann/json.hpp)
provide(rapidjson PkgConfig::rapidjson rapidjson/encodedstream.h)
provide(uring PkgConfig::uring liburing.h)
provide(xxhash PkgConfig::xxhash xxhash.h)
provide(yaml PkgConfig::yaml yaml-cpp/yaml.h)
if(OVERSPILL_TESTS)
  provide(gtest GTest::gtest_main gtest/gtest.h)
endif()

if(NOT TARGET third_party_xxhash)
  set(CMAKE_REQUIRED_LIBRARIES PkgConfig::xxhash)
  check_cxx_symbol_exists(XXH3_64bits_dispatch xxh_x86dispatch.h HAVE_XXHASH_DISPATCH)
  unset(CMAKE_REQUIRED_LIBRARIES)
  if(HAVE_XXHASH_DISPATCH)
    target_compile_definitions(deps::xxhash INTERFACE OVERSPILL_XXHASH_DISPATCH)
  endif()
endif()
