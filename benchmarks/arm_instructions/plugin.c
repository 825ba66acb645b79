/* A qemu plug-in that counts the instructions run in each block of a program with one thread.
 *
 * Whenever the program calls getppid, the plug-in replaces the file that its argument names with the counts since the
 * last such call: a line for each block, with its address and its instructions.
 * Debian ships no header for plug-ins, so the functions of qemu 7.2 are declared here. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct qemu_plugin_tb qemu_block;
size_t qemu_plugin_tb_n_insns(const qemu_block *);
uint64_t qemu_plugin_tb_vaddr(const qemu_block *);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t plugin, void (*)(uint64_t, qemu_block *));
void qemu_plugin_register_vcpu_tb_exec_inline(qemu_block *, int operation, void *counter, uint64_t amount);
void qemu_plugin_register_vcpu_syscall_cb(uint64_t plugin, void (*)(uint64_t, unsigned, int64_t));

enum { OPERATION_ADD = 0, SYSCALL_GETPPID = 173 };

typedef struct tally {
    struct tally *next;
    uint64_t address, instructions;
} tally;

int qemu_plugin_version = 1;
static tally *tallies;
static char *path;

static void count_block(uint64_t plugin, qemu_block *block) {
    tally *added = malloc(sizeof *added);
    *added = (tally){tallies, qemu_plugin_tb_vaddr(block), 0};
    tallies = added;
    qemu_plugin_register_vcpu_tb_exec_inline(block, OPERATION_ADD, &added->instructions, qemu_plugin_tb_n_insns(block));
}

static void write_counts(uint64_t plugin, unsigned processor, int64_t syscall) {
    if (syscall != SYSCALL_GETPPID) return;
    FILE *file = fopen(path, "w");
    for (tally *each = tallies; each; each = each->next) {
        if (each->instructions) fprintf(file, "%" PRIu64 " %" PRIu64 "\n", each->address, each->instructions);
        each->instructions = 0;
    }
    fclose(file);
}

/* The one argument is `counts=PATH`. */
int qemu_plugin_install(uint64_t plugin, const void *info, int count, char **arguments) {
    if (count != 1) return 1;
    path = strdup(strchr(arguments[0], '=') + 1);
    qemu_plugin_register_vcpu_tb_trans_cb(plugin, count_block);
    qemu_plugin_register_vcpu_syscall_cb(plugin, write_counts);
    return 0;
}
