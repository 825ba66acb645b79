/* A qemu plug-in that counts how often each block of a program with one thread runs.
 *
 * Whenever the program calls getppid, the plug-in replaces the file that its argument names with what has happened
 * since the last such call. The first line has the instructions that had run each time that the program read the
 * clock. Then comes a line for each block: its address, its runs, and its code in hexadecimal.
 * Debian ships no header for plug-ins, so the functions of qemu 7.2 are declared here. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct qemu_plugin_tb qemu_block;
typedef struct qemu_plugin_insn qemu_instruction;
size_t qemu_plugin_tb_n_insns(const qemu_block *);
uint64_t qemu_plugin_tb_vaddr(const qemu_block *);
qemu_instruction *qemu_plugin_tb_get_insn(const qemu_block *, size_t index);
const void *qemu_plugin_insn_data(const qemu_instruction *);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t plugin, void (*)(uint64_t, qemu_block *));
void qemu_plugin_register_vcpu_tb_exec_inline(qemu_block *, int operation, void *counter, uint64_t amount);
void qemu_plugin_register_vcpu_syscall_cb(uint64_t plugin, void (*)(uint64_t, unsigned, int64_t));

enum { OPERATION_ADD = 0, SYSCALL_CLOCK_GETTIME = 113, SYSCALL_GETPPID = 173, MOST_READINGS = 1 << 16 };

typedef struct tally {
    struct tally *next;
    uint64_t address, runs;
    size_t bytes;
    unsigned char code[];
} tally;

int qemu_plugin_version = 1;
static tally *tallies;
static char *path;
static uint64_t instructions, readings[MOST_READINGS];
static size_t reading_count;

static void count_block(uint64_t plugin, qemu_block *block) {
    const size_t length = qemu_plugin_tb_n_insns(block);
    tally *added = malloc(sizeof *added + 4 * length);
    *added = (tally){tallies, qemu_plugin_tb_vaddr(block), 0, 4 * length};
    for (size_t i = 0; i < length; i++)
        memcpy(added->code + 4 * i, qemu_plugin_insn_data(qemu_plugin_tb_get_insn(block, i)), 4);
    tallies = added;
    qemu_plugin_register_vcpu_tb_exec_inline(block, OPERATION_ADD, &added->runs, 1);
    qemu_plugin_register_vcpu_tb_exec_inline(block, OPERATION_ADD, &instructions, length);
}

static void write_counts(void) {
    FILE *file = fopen(path, "w");
    for (size_t i = 0; i < reading_count; i++) fprintf(file, "%" PRIu64 " ", readings[i]);
    reading_count = 0;
    for (tally *each = tallies; each; each = each->next) {
        if (!each->runs) continue;
        fprintf(file, "\n%" PRIu64 " %" PRIu64 " ", each->address, each->runs);
        for (size_t i = 0; i < each->bytes; i++) fprintf(file, "%02x", each->code[i]);
        each->runs = 0;
    }
    fclose(file);
}

static void watch_syscall(uint64_t plugin, unsigned processor, int64_t syscall) {
    if (syscall == SYSCALL_CLOCK_GETTIME && reading_count < MOST_READINGS) readings[reading_count++] = instructions;
    if (syscall == SYSCALL_GETPPID) write_counts();
}

/* The one argument is `counts=PATH`. */
int qemu_plugin_install(uint64_t plugin, const void *info, int count, char **arguments) {
    if (count != 1) return 1;
    path = strdup(strchr(arguments[0], '=') + 1);
    qemu_plugin_register_vcpu_tb_trans_cb(plugin, count_block);
    qemu_plugin_register_vcpu_syscall_cb(plugin, watch_syscall);
    return 0;
}
