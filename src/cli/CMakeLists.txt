file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(overspill ${sources})
target_compile_definitions(overspill PRIVATE OVERSPILL_VERSION="${OVERSPILL_VERSION}")
target_compile_options(overspill PRIVATE -Wall -Wextra)
target_link_libraries(overspill PRIVATE overspill_advice overspill_checkpoint overspill_dlio
                                        deps::cli11 portable)
