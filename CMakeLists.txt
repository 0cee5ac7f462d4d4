cmake_minimum_required(VERSION 3.18)
project(gradlint LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR
    "gradlint compiles its fixed kernels when it is installed, and no working C++17 compiler was found. "
    "Install one and try again: `apt install g++` or `dnf install gcc-c++` on Linux, `xcode-select --install` "
    "on macOS, the Visual Studio Build Tools on Windows. Set CXX to choose a compiler. No CUDA toolkit is needed.")
endif()
enable_language(CXX)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_MSVC_RUNTIME_LIBRARY MultiThreaded)
find_package(Threads REQUIRED)

set(SOURCES gradlint/native/csrc)
add_library(kernels MODULE ${SOURCES}/host.cpp)
set_target_properties(kernels PROPERTIES PREFIX "")
target_link_libraries(kernels PRIVATE Threads::Threads)

# One copy of the phases per instruction set; host.cpp chooses among them at run time.
function(add_phases target)
  add_library(${target} OBJECT ${SOURCES}/host_phases.cpp)
  target_compile_definitions(${target} PRIVATE GRADLINT_TARGET=${target})
  target_compile_options(${target} PRIVATE ${ARGN})
  if(NOT MSVC)
    # The kernels find NaN and Inf by arithmetic, so fast-math must stay off whatever CXXFLAGS says.
    target_compile_options(${target} PRIVATE -fno-fast-math -fno-math-errno)
  endif()
  target_link_libraries(kernels PRIVATE ${target})
endfunction()

add_phases(baseline)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  add_phases(avx2 -mavx2 -mfma -mf16c)
  add_phases(avx512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c)
  target_compile_definitions(kernels PRIVATE GRADLINT_X86_LEVELS)
endif()

# The digests by which host.py refuses a library that was built from other kernels than its own.
file(GLOB headers ${PROJECT_SOURCE_DIR}/${SOURCES}/*.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${headers})
foreach(header IN LISTS headers)
  file(SHA256 ${header} digest)
  string(APPEND digests "    '${digest}',\n")
endforeach()

# A package of its own, so that the library is still found when a checkout's gradlint/ shadows the installed one.
file(WRITE ${CMAKE_BINARY_DIR}/__init__.py
  "\"\"\"Holds the host build of gradlint's fixed kernels.\"\"\"\n\nHEADERS = {\n${digests}}\n")
install(TARGETS kernels LIBRARY DESTINATION gradlint_native)
install(FILES ${CMAKE_BINARY_DIR}/__init__.py DESTINATION gradlint_native)
