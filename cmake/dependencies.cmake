include(CheckCXXSymbolExists)
find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(fmt 9 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
pkg_check_modules(hwy REQUIRED IMPORTED_TARGET GLOBAL libhwy>=1.0.3)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET GLOBAL libxxhash>=0.8)
pkg_check_modules(yaml REQUIRED IMPORTED_TARGET GLOBAL yaml-cpp>=0.7)

# Static where possible, so that the result needs one library fewer at run time.
find_library(URING_LIBRARY NAMES liburing.a uring REQUIRED)
find_path(AIO_INCLUDE_DIR libaio.h REQUIRED)  # the library itself is opened at run time

set(CMAKE_REQUIRED_LIBRARIES PkgConfig::xxhash)
check_cxx_symbol_exists(XXH3_64bits_dispatch xxh_x86dispatch.h HAVE_XXHASH_DISPATCH)
unset(CMAKE_REQUIRED_LIBRARIES)
