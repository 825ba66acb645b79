/* With one task for each thread, a layer takes as long as its slowest core does. With more, a fast core claims more of
 * them. Finer is not always better, for the last task may still fall to a slow core, and each task costs a little. So
 * the pool's way of handing out tasks is played through for each count, at the speeds that the system states. */
#define _GNU_SOURCE
#define _DARWIN_C_SOURCE

#include "cores.h"

#include <fcntl.h>
#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

#define MOST_SHARES_PER_THREAD 6

/* A desktop's favoured cores are closer to the others than this. */
#define NEARLY_EQUAL 0.9

/* What a layer loses for each further task of each thread: halos and weights are read again, and tiles are cut short. */
#define COST_OF_CUTTING 0.1

/* A stated speed is only a guide, so a count must also do well if the slower cores are this much slower or faster. */
static const double misjudgements[] = {0.85, 1, 1.15};

static int faster_first(const void *a, const void *b) {
    const double first = *(const double *)a, second = *(const double *)b;
    return (first < second) - (first > second);
}

/* Adds to `times[n]` how long a layer takes in `n` tasks, if each goes to the core that is free first. */
static void add_times(const double *speeds, int cores, double misjudgement, double *times) {
    double free_at[PG_MOST_CORES] = {0}, end = 0;
    for (int tasks = 1; tasks <= MOST_SHARES_PER_THREAD * cores; tasks++) {
        int next = 0;
        for (int core = 1; core < cores; core++)
            if (free_at[core] < free_at[next]) next = core;
        const double speed = speeds[next] / speeds[0];
        free_at[next] += 1 / (speed < NEARLY_EQUAL ? fmin(speed * misjudgement, 1) : speed);
        end = fmax(end, free_at[next]);
        times[tasks] += end / tasks * (1 + COST_OF_CUTTING * tasks / cores);
    }
}

/* The system moves busy threads to its fastest cores. */
static int shares_at(double *speeds, int cores, int threads) {
    if (threads > cores) return threads;
    qsort(speeds, (size_t)cores, sizeof *speeds, faster_first);
    if (speeds[threads - 1] >= NEARLY_EQUAL * speeds[0]) return threads;

    double times[MOST_SHARES_PER_THREAD * PG_MOST_CORES + 1] = {0};
    for (size_t i = 0; i < sizeof misjudgements / sizeof *misjudgements; i++)
        add_times(speeds, threads, misjudgements[i], times);
    int best = threads;
    for (int tasks = threads; tasks <= MOST_SHARES_PER_THREAD * threads; tasks++)
        if (times[tasks] < times[best]) best = tasks;
    return best;
}

/* Whether every core has a positive number in the file of this name. */
static int read_speeds(const char *folder, const char *name, const int *cores, int count, double *speeds) {
    for (int i = 0; i < count; i++) {
        char path[512], text[16] = "";
        snprintf(path, sizeof path, "%s/cpu%d/%s", folder, cores[i], name);
        const int descriptor = open(path, O_RDONLY | O_CLOEXEC);
        if (descriptor < 0) return 0;
        const ssize_t length = read(descriptor, text, sizeof text - 1);
        close(descriptor);
        speeds[i] = length > 0 ? (double)strtol(text, NULL, 10) : 0;
        if (speeds[i] <= 0) return 0;
    }
    return 1;
}

/* A capacity counts the work of a cycle too, and so says more than the top frequency. */
int pg_shares_on(const char *folder, const int *cores, int core_count, int threads) {
    double speeds[PG_MOST_CORES];
    if (threads < 2 || core_count > PG_MOST_CORES) return threads;
    const int is_known = read_speeds(folder, "cpu_capacity", cores, core_count, speeds) ||
                         read_speeds(folder, "cpufreq/cpuinfo_max_freq", cores, core_count, speeds);
    return is_known ? shares_at(speeds, core_count, threads) : threads;
}

#if defined(__linux__)
int pg_host_shares(int threads) {
    cpu_set_t allowed;
    if (threads < 2 || sched_getaffinity(0, sizeof allowed, &allowed)) return threads;
    int cores[PG_MOST_CORES], count = 0;
    for (int core = 0; core < CPU_SETSIZE && count < PG_MOST_CORES; core++)
        if (CPU_ISSET(core, &allowed)) cores[count++] = core;
    return pg_shares_on("/sys/devices/system/cpu", cores, count, threads);
}
#elif defined(__APPLE__)
/* The system tells only how many cores are of each kind. The speed of an efficiency core is a guess. */
#define EFFICIENCY_SPEED 0.35

static int cores_named(const char *name) {
    int count = 0;
    size_t size = sizeof count;
    return sysctlbyname(name, &count, &size, NULL, 0) ? 0 : count;
}

int pg_host_shares(int threads) {
    const int fast = cores_named("hw.perflevel0.logicalcpu"), all = fast + cores_named("hw.perflevel1.logicalcpu");
    if (threads <= fast || all > PG_MOST_CORES) return threads;
    double speeds[PG_MOST_CORES];
    for (int core = 0; core < all; core++) speeds[core] = core < fast ? 1 : EFFICIENCY_SPEED;
    return shares_at(speeds, all, threads);
}
#else
int pg_host_shares(int threads) { return threads; }
#endif
