/* What pocketgraph-run says on standard error: always one line, whatever characters a file's name holds. */
#ifndef MESSAGES_H
#define MESSAGES_H

#include <stddef.h>

__attribute__((format(printf, 1, 2))) void note(const char *format, ...);

/* Ends the program with status 2. */
__attribute__((format(printf, 1, 2))) _Noreturn void fail(const char *format, ...);

/* Zeroed memory, or the end of the program. */
void *allocate(size_t count, size_t size);

#endif
