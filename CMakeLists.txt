# Builds libpocketgraph, which runs .pocket files in an app, and pocketgraph-run. See docs/apps.md.
# The Python package does not use this file: pip builds it with setup.py.
cmake_minimum_required(VERSION 3.21)

set(version_file ${CMAKE_CURRENT_SOURCE_DIR}/schema/version.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${version_file})
file(STRINGS ${version_file} version_line REGEX "^__version__ = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(pocketgraph VERSION ${version} DESCRIPTION "Runs neural networks from .pocket files" LANGUAGES C)

option(POCKETGRAPH_JAVA "Build the Java binding" OFF)
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "The kind of build" FORCE)
endif()

include(GNUInstallDirs)
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

if(APPLE)
    add_link_options(LINKER:-dead_strip)
else()
    add_link_options(LINKER:--gc-sections)
endif()

# Newer phones have pages of 16 KiB, and load no library that is linked for smaller ones.
set(page_size $<$<BOOL:${ANDROID}>:LINKER:-z,max-page-size=16384>)
add_link_options(${page_size})

set(native ${CMAKE_CURRENT_SOURCE_DIR}/delegates/cpu/native)
set(header ${native}/include/pocketgraph.h)
file(GLOB_RECURSE sources RELATIVE ${native} CONFIGURE_DEPENDS ${native}/*.c)
list(FILTER sources EXCLUDE REGEX "^python/")
list(TRANSFORM sources PREPEND ${native}/)

# The flags are those of setup.py, which gives their reasons. A debug build of an app gets them too, since the kernels
# are of no use without optimization.
add_library(pocketgraph_objects OBJECT ${sources} library/version.c)
target_include_directories(pocketgraph_objects PRIVATE ${native}/include)
target_compile_options(pocketgraph_objects PRIVATE
    $<$<NOT:$<CONFIG:MinSizeRel>>:-O2> -ffp-contract=off -fno-math-errno -fno-strict-aliasing -pthread
    -ffunction-sections -fdata-sections
)
set_source_files_properties(library/version.c PROPERTIES COMPILE_DEFINITIONS PG_VERSION="${PROJECT_VERSION}")

add_library(pocketgraph SHARED $<TARGET_OBJECTS:pocketgraph_objects>)
add_library(pocketgraph::pocketgraph ALIAS pocketgraph)
target_link_libraries(pocketgraph PRIVATE -pthread m)

add_library(pocketgraph_static STATIC $<TARGET_OBJECTS:pocketgraph_objects>)
add_library(pocketgraph::static ALIAS pocketgraph_static)
set_target_properties(pocketgraph_static PROPERTIES OUTPUT_NAME pocketgraph EXPORT_NAME static)
target_link_libraries(pocketgraph_static INTERFACE -pthread m)
target_link_options(pocketgraph_static INTERFACE ${page_size})

foreach(target pocketgraph pocketgraph_static)
    target_include_directories(${target} INTERFACE
        $<BUILD_INTERFACE:${native}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
    )
endforeach()
configure_file(${header} pocketgraph.h COPYONLY)

if(POCKETGRAPH_JAVA)
    add_subdirectory(library/java)
endif()

# As a part of another project, only the libraries are wanted.
if(PROJECT_IS_TOP_LEVEL)
    # It is linked statically, so that the one file can be copied to a phone.
    file(GLOB runner_sources CONFIGURE_DEPENDS library/runner/*.c)
    add_executable(pocketgraph-run ${runner_sources})
    target_compile_definitions(pocketgraph-run PRIVATE _POSIX_C_SOURCE=200809L _DARWIN_C_SOURCE _FILE_OFFSET_BITS=64)
    target_link_libraries(pocketgraph-run PRIVATE pocketgraph::static)
    set_target_properties(pocketgraph-run PROPERTIES MACOSX_BUNDLE OFF)

    include(library/install.cmake)
endif()
