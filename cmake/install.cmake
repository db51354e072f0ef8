# What `cmake --install` gives: the program, the public headers and find_package(overspill).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# Shared, so that its users need none of the libraries that it was built with.
get_property(folders GLOBAL PROPERTY overspill_folders)
add_library(overspill_shared SHARED)
add_library(overspill::overspill ALIAS overspill_shared)
foreach(folder ${folders})
  target_sources(overspill_shared PRIVATE $<TARGET_OBJECTS:${folder}>)
endforeach()
target_link_libraries(overspill_shared PRIVATE ${folders})
target_compile_features(overspill_shared PUBLIC cxx_std_20)
target_include_directories(overspill_shared INTERFACE
                           $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# A user's own liburing must not take the place of the one inside.
target_link_options(overspill_shared PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(overspill_shared PROPERTIES
                      OUTPUT_NAME overspill
                      EXPORT_NAME overspill
                      VERSION ${PROJECT_VERSION}
                      SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/overspill)
write_basic_package_version_file(overspill-config-version.cmake COMPATIBILITY SameMinorVersion)

install(TARGETS overspill)
install(TARGETS overspill_shared EXPORT overspill)
install(DIRECTORY include/overspill TYPE INCLUDE)
install(EXPORT overspill NAMESPACE overspill:: FILE overspill-config.cmake
        DESTINATION ${package_folder})
install(FILES ${PROJECT_BINARY_DIR}/overspill-config-version.cmake DESTINATION ${package_folder})
install(FILES LICENSE THIRD-PARTY-NOTICES TYPE DOC)
