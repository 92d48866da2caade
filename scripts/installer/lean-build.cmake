# llama-cpp-python always builds llama.cpp's `common` library, which takes half of the compile and
# which nothing here calls. A plain variable set inside the llama.cpp project hides its option.
set(LLAMA_BUILD_COMMON OFF)

# The binding's wheel leaves out these licences, which a bundle must carry.
install(FILES "${PROJECT_SOURCE_DIR}/LICENSE" DESTINATION llama_cpp/licences)
install(DIRECTORY "${PROJECT_SOURCE_DIR}/licenses/" "${PROJECT_SOURCE_DIR}/vendor/"
        DESTINATION llama_cpp/licences FILES_MATCHING PATTERN "LICENSE*")

# Vulkan's shader generator is a project of its own. Where it would be built, Visual Studio's paths
# pass 260 characters, which its file tracker refuses whatever Windows allows.
set_property(DIRECTORY PROPERTY EP_PREFIX "${CMAKE_BINARY_DIR}/ep")

# The binding turns Metal on for every Mac, also an Intel one and one whose Metal build has failed.
if(NOT CORTEXLITE_BACKEND STREQUAL "metal")
  set(GGML_METAL OFF)
endif()
