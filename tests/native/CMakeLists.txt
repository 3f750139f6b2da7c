add_executable(kernels_test kernels_test.cpp)
target_compile_options(kernels_test PRIVATE -O1 ${warnings})
target_link_libraries(kernels_test PRIVATE core)
