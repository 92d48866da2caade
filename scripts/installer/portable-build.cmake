# Makes a build of llama-cpp-python fit for other machines. It is read by the binding's own project.

# Each module for the CPU takes a minute to compile. Our kernels do most of the work where there is
# AVX2 or Arm's dot product, so one module for each generation is enough. ggml loads the best that
# the processor can run.
set(KEPT_VARIANTS x64 sandybridge haswell icelake sapphirerapids
                  armv8.0_1 armv8.2_2 armv8.6_1 apple_m1 apple_m2_m3)

# A wheel cannot hold links, so each versioned name would be another copy of its library.
set(CMAKE_PLATFORM_NO_VERSIONED_SONAME ON)

if(MSVC)
  # Windows need not have the C++ runtime. If it has an older one, that is the one that loads.
  set(CMAKE_INSTALL_SYSTEM_RUNTIME_DESTINATION llama_cpp/lib)
  include(InstallRequiredSystemLibraries)
  add_compile_definitions(_DISABLE_CONSTEXPR_MUTEX_CONSTRUCTOR)
else()
  add_compile_options("-ffile-prefix-map=${CMAKE_SOURCE_DIR}/=" "-ffile-prefix-map=${CMAKE_BINARY_DIR}/=")
endif()

# ggml builds all of its variants or one. So an unwanted one is left with no code, and is deleted.
function(leave_out module)
  file(TOUCH "${CMAKE_BINARY_DIR}/empty.c")
  set_target_properties(${module} PROPERTIES SOURCES "${CMAKE_BINARY_DIR}/empty.c"
                        LINK_LIBRARIES "" COMPILE_OPTIONS "")
  set_target_properties(${module}-feats PROPERTIES EXCLUDE_FROM_ALL ON)
  install(CODE "file(REMOVE \"\${CMAKE_INSTALL_PREFIX}/llama_cpp/lib/$<TARGET_FILE_NAME:${module}>\")")
endfunction()

function(finish_modules)
  foreach(module IN LISTS GGML_AVAILABLE_BACKENDS)
    # By default a module would look for libraries where they were on the machine that built it.
    set_target_properties(${module} PROPERTIES INSTALL_RPATH_USE_LINK_PATH OFF BUILD_WITH_INSTALL_RPATH ON
                          INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
    if(module MATCHES "^ggml-cpu-(.+)")
      if(NOT CMAKE_MATCH_1 IN_LIST KEPT_VARIANTS)
        leave_out(${module})
      endif()
    endif()
  endforeach()
endfunction()

cmake_language(DEFER CALL finish_modules)
