# Gets C++ sources from the Python package index, which is all that some machines can reach. Each
# archive is pinned by its hash and only unpacked: none of its own build scripts runs.

if(DEFINED ENV{OVERSPILL_DOWNLOADS})
  set(downloads "$ENV{OVERSPILL_DOWNLOADS}")
else()
  set(downloads "${PROJECT_BINARY_DIR}/downloads")
endif()

# The index that pip or uv is set to use.
function(package_index result)
  find_program(python NAMES python3 HINTS "${Python_ROOT_DIR}/bin" NO_CACHE)
  # pip hides itself from an isolated build through PYTHONPATH.
  execute_process(COMMAND "${CMAKE_COMMAND}" -E env --unset=PYTHONPATH
                          "${python}" -m pip config get global.index-url
                  OUTPUT_VARIABLE configured OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(choices $ENV{PIP_INDEX_URL} $ENV{UV_DEFAULT_INDEX} $ENV{UV_INDEX_URL} ${configured}
              https://pypi.org/simple)
  list(GET choices 0 index)
  string(REGEX REPLACE "/+$" "" index "${index}")
  set(${result} "${index}" PARENT_SCOPE)
endfunction()

function(cannot_download project archive reason)
  message(FATAL_ERROR
          "Overspill needs a C++ library that this system lacks, and cannot download ${archive}, "
          "which holds it, from the package index: ${reason}. Set PIP_INDEX_URL to an index that "
          "has \"${project}\", or put that file into a folder and name the folder in "
          "OVERSPILL_DOWNLOADS. docs/installing.md also lists system packages that do instead.")
endfunction()

function(download project archive)
  package_index(index)
  set(partial "${downloads}/${archive}.partial")
  set(url "${index}/${project}/")
  foreach(step page archive)
    file(DOWNLOAD "${url}" "${partial}" STATUS status INACTIVITY_TIMEOUT 120 NETRC OPTIONAL)
    list(POP_FRONT status code)
    if(NOT code EQUAL 0)
      cannot_download(${project} ${archive} "${status}")
    elseif(step STREQUAL page)
      file(READ "${partial}" links)
      if(NOT links MATCHES "href=[\"']([^\"'#]*${archive}[^\"'#]*)")
        cannot_download(${project} ${archive} "it is not listed")
      endif()
      set(link "${CMAKE_MATCH_1}")
      if(link MATCHES "^[a-z]+://")
        set(url "")
      elseif(link MATCHES "^/")
        string(REGEX MATCH "^[a-z]+://[^/]*" url "${url}")
      endif()
      string(APPEND url "${link}")
    endif()
  endforeach()
  file(RENAME "${partial}" "${downloads}/${archive}")
endfunction()

# Unpacks `folder` of an sdist, and gives its path in `result`.
function(unpack result project archive sha256 folder)
  string(REPLACE ".tar.gz" "" top "${archive}")
  set(sources "${PROJECT_BINARY_DIR}/third_party")
  set(unpacked "${sources}/${top}/${folder}")
  set(${result} "${unpacked}" PARENT_SCOPE)
  if(EXISTS "${unpacked}.done")
    return()
  endif()
  file(LOCK "${downloads}" DIRECTORY GUARD FUNCTION) # builds may share the folder
  if(NOT EXISTS "${downloads}/${archive}")
    message(STATUS "Downloading ${archive}")
    download(${project} ${archive})
  endif()
  file(SHA256 "${downloads}/${archive}" found)
  if(NOT found STREQUAL sha256)
    message(FATAL_ERROR "${downloads}/${archive} is not the file that Overspill is built with: its "
                        "SHA-256 is ${found}, not ${sha256}. Delete it, and build again.")
  endif()
  file(ARCHIVE_EXTRACT INPUT "${downloads}/${archive}" DESTINATION "${sources}"
       PATTERNS "${top}/${folder}")
  file(TOUCH "${unpacked}.done")
endfunction()
