# Copies SOURCE to TARGET, with FROM replaced by TO.
file(READ ${SOURCE} original)
string(REPLACE "${FROM}" "${TO}" mutated "${original}")
if(mutated STREQUAL original)
  message(FATAL_ERROR "${SOURCE} no longer has `${FROM}`. Update its mutant.")
endif()
file(WRITE ${TARGET} "${mutated}")
