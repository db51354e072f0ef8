find_package(CLI11 2.1 REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(overspill ${sources})
target_compile_definitions(overspill PRIVATE OVERSPILL_VERSION="${PROJECT_VERSION}")
target_compile_options(overspill PRIVATE -Wall -Wextra)
target_link_libraries(overspill PRIVATE overspill_advice overspill_checkpoint overspill_dlio
                                        overspill_launch CLI11::CLI11)

# In a wheel it goes where pip puts the Python subcommands, so that it finds them beside itself.
if(SKBUILD)
  install(TARGETS overspill RUNTIME DESTINATION "${SKBUILD_SCRIPTS_DIR}")
else()
  install(TARGETS overspill RUNTIME)
endif()
