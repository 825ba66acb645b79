#include "failure.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* The bytes of the character at `text`; 0 if it is no UTF-8, or could drive a terminal. */
static size_t printable_bytes(const unsigned char *text) {
    if (text[0] < 0x80) return text[0] >= 0x20 && text[0] != 0x7f;
    if (text[0] < 0xc2 || text[0] > 0xf4) return 0;
    const size_t length = text[0] < 0xe0 ? 2 : text[0] < 0xf0 ? 3 : 4;
    uint32_t code = text[0] & (0x7fu >> length);
    for (size_t i = 1; i < length; i++) {
        if ((text[i] & 0xc0) != 0x80) return 0;
        code = code << 6 | (text[i] & 0x3f);
    }
    const uint32_t least = length == 2 ? 0xa0 : length == 3 ? 0x800 : 0x10000;
    const bool is_character = code >= least && code <= 0x10ffff && (code < 0xd800 || code > 0xdfff);
    const bool changes_direction = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
    return is_character && !changes_direction ? length : 0;
}

static void write_message(pg_error *error, const char *op, const char *name, const char *format, va_list arguments) {
    if (!error) return;
    char raw[sizeof error->message];
    const size_t start = op ? (size_t)snprintf(raw, sizeof raw, "%.40s \"%.160s\": ", op, name) : 0;
    vsnprintf(raw + start, sizeof raw - start, format, arguments);

    char *to = error->message;
    const char *const last_start = error->message + sizeof error->message - 5;
    for (const unsigned char *from = (const unsigned char *)raw; *from && to <= last_start;) {
        const size_t bytes = printable_bytes(from);
        if (bytes) {
            memcpy(to, from, bytes);
            to += bytes;
            from += bytes;
        } else {
            to += snprintf(to, 5, "\\x%02x", *from++);
        }
    }
    *to = 0;
}

pg_status pg_report(pg_error *error, pg_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    write_message(error, NULL, NULL, format, arguments);
    va_end(arguments);
    return status;
}

pg_status pg_attempt(pg_guard *guard, pg_error *error, void (*work)(void *), void *context) {
    guard->status = PG_STATUS_OK;
    guard->error = error;
    guard->op = NULL;
    if (!setjmp(guard->jump)) work(context);
    return guard->status;
}

void pg_fail(pg_guard *guard, pg_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    write_message(guard->error, guard->op, guard->name, format, arguments);
    va_end(arguments);
    pg_pass_on(guard, status);
}

void pg_pass_on(pg_guard *guard, pg_status status) {
    guard->status = status;
    longjmp(guard->jump, 1);
}

void pg_fail_as_damaged(pg_guard *guard, const char *problem) {
    pg_fail(guard, PG_STATUS_BAD_FILE, "the file is damaged: %s; copy or convert it again", problem);
}
