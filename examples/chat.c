/* A whole chat. Each line of standard input is a turn.
 *
 *     cc examples/chat.c -Ibuild build/libpocketgraph.a -pthread -lm -o chat
 *     ./chat SmolLM2-135M-Instruct.pocket */
#include <pocketgraph.h>
#include <stdio.h>
#include <string.h>

/* Control characters are left out, so that a model cannot drive the terminal. */
static void show(const char *piece) {
    for (const unsigned char *at = (const unsigned char *)piece; *at; at++) {
        if (at[0] == 0xc2 && at[1] < 0xa0) at++;
        else if ((*at >= ' ' && *at != 0x7f) || *at == '\n' || *at == '\t') putchar(*at);
    }
    fflush(stdout);
}

int main(int count, char **arguments) {
    const pg_session_options session = {.size = sizeof session, .threads = 2};
    const pg_generator_options options = {.size = sizeof options, .temperature = 0.6f, .top_p = 0.9f};
    pg_model *model = NULL;
    pg_generator *generator = NULL;
    pg_error error = {"give the path of a .pocket file"};
    pg_status status = count == 2 ? pg_model_open(arguments[1], NULL, &model, &error) : PG_STATUS_BAD_ARGUMENT;
    if (!status) status = pg_generator_open(model, &session, &options, &generator, &error);

    static char line[1 << 16];
    while (!status && fputs("> ", stderr) >= 0 && fgets(line, sizeof line, stdin)) {
        line[strcspn(line, "\r\n")] = 0;
        status = pg_generator_chat(generator, line, &error);
        const char *piece;
        while (!status && !(status = pg_generator_next(generator, &piece, &error)) && piece) show(piece);
        show("\n");
    }

    if (status) fprintf(stderr, "error: %s\n", error.message);
    pg_generator_close(generator);
    pg_model_close(model);
    return status ? 2 : 0;
}
