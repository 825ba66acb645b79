# libpocketgraph_jni holds the whole runtime, so an app ships no other library of ours.
add_library(pocketgraph_jni SHARED native.c)
target_link_libraries(pocketgraph_jni PRIVATE pocketgraph::static)
target_compile_options(pocketgraph_jni PRIVATE -Wno-unused-parameter)
if(NOT APPLE)
    target_link_options(pocketgraph_jni PRIVATE LINKER:--exclude-libs,ALL)
endif()

# The NDK has jni.h, and Gradle compiles the classes.
if(ANDROID)
    return()
endif()

find_package(Java REQUIRED COMPONENTS Development)
include(UseJava)
set(CMAKE_JAVA_COMPILE_FLAGS --release 8 -encoding UTF-8 -Xlint:all,-options)
file(GLOB classes CONFIGURE_DEPENDS pocketgraph/*.java)
add_jar(pocketgraph_jar ${classes} OUTPUT_NAME pocketgraph OUTPUT_DIR ${PROJECT_BINARY_DIR})

# The headers are those of the JDK that has that compiler. One without a window system would not pass as REQUIRED.
file(REAL_PATH ${Java_JAVAC_EXECUTABLE} javac)
get_filename_component(JAVA_HOME ${javac}/../.. ABSOLUTE)
find_package(JNI QUIET)
target_include_directories(pocketgraph_jni PRIVATE ${JAVA_INCLUDE_PATH} ${JAVA_INCLUDE_PATH2})
set_target_properties(pocketgraph_jni PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

install(TARGETS pocketgraph_jni)
install_jar(pocketgraph_jar DESTINATION ${CMAKE_INSTALL_DATADIR}/java)
