# One program for each folder of src/ that has tests.
set(folders base io handle store optim engine checkpoint bench dlio)
if(NOT OVERSPILL_SANITIZE STREQUAL "thread")
  list(APPEND folders config ranks advice) # these start no thread
endif()
foreach(folder ${folders})
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cc)
  if(NOT sources)
    continue()
  endif()
  add_executable(${folder}_test ${sources})
  target_include_directories(${folder}_test PRIVATE .)
  target_link_libraries(${folder}_test PRIVATE overspill_${folder} deps::gtest)
  add_test(NAME ${folder} COMMAND ${folder}_test --gtest_brief=1)
  set_tests_properties(${folder} PROPERTIES TIMEOUT 600)
endforeach()
if(TARGET config_test)
  set_target_properties(config_test PROPERTIES UNITY_BUILD OFF) # as its library
endif()

# On real threads, which the sanitizers can follow.
add_custom_target(simulator_for_tests ALL DEPENDS simulator)
add_test(NAME simulator COMMAND simulator --seeds 150)
