#include "messages.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

/* UTF-8 has a second range of control characters, which terminals obey too. */
static void blank_controls(unsigned char *text) {
    for (; *text; text++) {
        if (iscntrl(*text)) *text = '?';
        if (text[0] == 0xc2 && text[1] >= 0x80 && text[1] < 0xa0) text[0] = text[1] = '?';
    }
}

static void say(const char *kind, const char *format, va_list arguments) {
    char line[8192];
    vsnprintf(line, sizeof line, format, arguments);
    blank_controls((unsigned char *)line);
    fprintf(stderr, "%s: %s\n", kind, line);
}

void note(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    say("note", format, arguments);
    va_end(arguments);
}

void fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    say("error", format, arguments);
    va_end(arguments);
    exit(2);
}

void *allocate(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size ? size : 1);
    if (!memory) fail("there is not enough memory for %.0f more bytes", (double)count * (double)size);
    return memory;
}
