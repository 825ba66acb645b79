#include "arguments.h"

#include <getopt.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "messages.h"

#define USAGE "pocketgraph-run MODEL.pocket INPUT.npy ... -o FOLDER"

static const char HELP[] =
    "usage: " USAGE "\n"
    "\n"
    "Runs a model on its inputs, given in order, and writes its outputs as FOLDER/0.npy, FOLDER/1.npy and so on.\n"
    "It prints load_ms, from opening the file to the first result, and run_ms, the median of the later runs.\n"
    "\n"
    "  --entry NAME     the entry point; by default, the model's first\n"
    "  --threads N      1 by default\n"
    "  --repeat N       how many runs follow the first; 1 by default\n"
    "  --seed N         makes the model's random ops repeat\n"
    "  --prefer-memory  leave out the algorithms that take more memory to be faster\n"
    "\n"
    "POCKETGRAPH_ISA names the kernel set; by default it is the fastest that the processor can run.\n";

/* What getopt_long gives. With a leading "-" in its list of letters, a word that is no flag comes in its turn too. */
enum { OPERAND = 1, ENTRY = 256, THREADS, REPEAT, SEED, PREFER_MEMORY };

static const struct option FLAGS[] = {
    {"entry", required_argument, NULL, ENTRY},
    {"threads", required_argument, NULL, THREADS},
    {"repeat", required_argument, NULL, REPEAT},
    {"seed", required_argument, NULL, SEED},
    {"prefer-memory", no_argument, NULL, PREFER_MEMORY},
    {"help", no_argument, NULL, 'h'},
    {NULL, 0, NULL, 0},
};

static int parse_count(const char *flag, const char *text, int least, int most) {
    char *end;
    const long count = strtol(text, &end, 10);
    if (end == text || *end || count < least || count > most)
        fail("%s is \"%s\"; give an integer from %d to %d", flag, text, least, most);
    return (int)count;
}

arguments parse_arguments(int count, char **words) {
    arguments parsed = {.threads = 1, .repeat = 1, .seed = -1};
    int operand_count = 0; /* They are gathered at the front of `words`, which getopt_long has done with. */
    for (;;) {
        const char *word = words[optind];
        const int flag = getopt_long(count, words, "-:o:h", FLAGS, NULL);
        if (flag == -1) break;
        switch (flag) {
        case OPERAND: words[1 + operand_count++] = optarg; break;
        case 'o': parsed.folder = optarg; break;
        case ENTRY: parsed.entry = optarg; break;
        case THREADS: parsed.threads = parse_count("--threads", optarg, 1, 256); break;
        case REPEAT: parsed.repeat = parse_count("--repeat", optarg, 0, 10000000); break;
        case SEED: parsed.seed = parse_count("--seed", optarg, 0, INT_MAX); break;
        case PREFER_MEMORY: parsed.prefer_memory = true; break;
        case 'h': fputs(HELP, stdout); exit(0);
        case ':': fail("%s needs a value; see --help", word);
        default: fail("there is no flag %s; see --help", word);
        }
    }
    while (optind < count) words[1 + operand_count++] = words[optind++]; /* What follows "--". */

    if (!operand_count) fail("name a model: " USAGE);
    if (!parsed.folder || !*parsed.folder) fail("name a folder for the outputs: " USAGE);
    parsed.model = words[1];
    parsed.inputs = words + 2;
    parsed.input_count = (size_t)operand_count - 1;
    return parsed;
}
