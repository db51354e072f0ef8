# Runs while a wheel is filled, and gives a binary its own copies of the shared libraries.
#
# Debian's archives cannot take their place: Highway and fmt have none, yaml-cpp's cannot go into a
# shared object, and xxHash's lacks AVX2 and AVX-512. `auditwheel repair` would put a Python script
# in the place of the program, and `pip wheel` does not run it.

function(patchelf)
  execute_process(COMMAND "${PATCHELF}" ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

# `built` has been installed into `binary_folder`. The copies go into `library_folder`, which pip
# will put at `relative_path` from the binary.
function(bundle_libraries built binary_folder library_folder relative_path)
  cmake_path(GET built FILENAME binary)
  cmake_path(ABSOLUTE_PATH binary BASE_DIRECTORY "${binary_folder}")
  if(PORTABLE)
    patchelf(--remove-rpath "${binary}") # conda's compiler adds its own folder
    return()
  endif()
  # Only those that THIRD-PARTY-NOTICES covers.
  file(GET_RUNTIME_DEPENDENCIES MODULES "${built}" RESOLVED_DEPENDENCIES_VAR libraries
       PRE_INCLUDE_REGEXES "^lib(fmt|hwy|uring|xxhash|yaml-cpp)\\.so" PRE_EXCLUDE_REGEXES ".*")
  if(NOT libraries)
    return()
  endif()
  file(MAKE_DIRECTORY "${library_folder}")
  foreach(library IN LISTS libraries)
    # A process loads one library of each name, and another module may need another release.
    cmake_path(GET library FILENAME name)
    file(SHA256 "${library}" hash)
    string(SUBSTRING ${hash} 0 8 hash)
    string(REPLACE ".so" "-${hash}.so" private_name ${name})
    file(COPY_FILE "${library}" "${library_folder}/${private_name}")
    file(CHMOD "${library_folder}/${private_name}"
         PERMISSIONS OWNER_READ OWNER_WRITE GROUP_READ WORLD_READ)
    patchelf(--set-soname ${private_name} "${library_folder}/${private_name}")
    patchelf(--replace-needed ${name} ${private_name} "${binary}")
  endforeach()
  patchelf(--add-rpath "$ORIGIN/${relative_path}" "${binary}")
endfunction()
