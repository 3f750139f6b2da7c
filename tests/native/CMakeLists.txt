add_executable(kernels_test kernels_test.cpp)
target_compile_options(kernels_test PRIVATE -O1 ${warnings})
target_link_libraries(kernels_test PRIVATE core)

if(TARGET kernels_amx)
  compile_kernels(amx_model amx ${vnni} -DFORERUN_TILES="${CMAKE_CURRENT_SOURCE_DIR}/tile_model.h")
  target_sources(kernels_test PRIVATE $<TARGET_OBJECTS:kernels_amx_model>)
  target_compile_definitions(kernels_test PRIVATE FORERUN_AMX_MODEL)
endif()
