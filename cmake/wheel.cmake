# What a wheel holds beside the Python files. A plain `cmake --install` leaves it out.
set(in_wheel COMPONENT wheel EXCLUDE_FROM_ALL)

install(TARGETS _native LIBRARY DESTINATION overspill ${in_wheel})
install(FILES ${PROJECT_BINARY_DIR}/stubs/overspill/_native.pyi DESTINATION overspill ${in_wheel})
# Where pip puts the Python subcommands, so that the program finds them beside itself.
install(TARGETS overspill RUNTIME DESTINATION "${SKBUILD_SCRIPTS_DIR}" ${in_wheel})

# An editable install stays on this machine, and uses its libraries.
if(SKBUILD_STATE STREQUAL "wheel")
  find_program(PATCHELF patchelf REQUIRED)
  # Each has copies of its own, because the way from bin/ to site-packages/ differs between Pythons.
  install(CODE "
    set(PATCHELF \"${PATCHELF}\")
    include(\"${CMAKE_CURRENT_LIST_DIR}/bundle.cmake\")
    set(PORTABLE ${OVERSPILL_PORTABLE})
    bundle_libraries(\"$<TARGET_FILE:_native>\" \"\${CMAKE_INSTALL_PREFIX}/overspill\"
                     \"\${CMAKE_INSTALL_PREFIX}/overspill/.libs\" .libs)
    bundle_libraries(\"$<TARGET_FILE:overspill>\" \"${SKBUILD_SCRIPTS_DIR}\"
                     \"${SKBUILD_DATA_DIR}/libexec/overspill\" ../libexec/overspill)"
    ${in_wheel})
endif()
