/* Cores of unequal speed, as in most phones, and the number of tasks that keeps them all busy to the end of a layer. */
#ifndef PG_CORES_H
#define PG_CORES_H

#define PG_MOST_CORES 256

/* Into how many even tasks a layer is best cut for so many threads of this process. It is `threads` on equal cores. */
int pg_host_shares(int threads);

/* The same for threads that run on the fastest of these cores, which a folder like /sys/devices/system/cpu describes. */
int pg_shares_on(const char *folder, const int *cores, int core_count, int threads);

#endif
