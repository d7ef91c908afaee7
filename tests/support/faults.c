/* Preloaded into a process, to inject faults that cannot safely be caused otherwise. FAULTS names a directory.
 * While it contains a file `hang`, appending to a regular file blocks.
 * Its file `clock` contains an offset in seconds that is added to CLOCK_REALTIME. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static FILE *open_fault_file(const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("FAULTS"), name);
    return fopen(path, "re");
}

ssize_t write(int fd, const void *data, size_t size) {
    struct stat status;
    if (fd > 2 && fcntl(fd, F_GETFL) & O_APPEND && !fstat(fd, &status) && S_ISREG(status.st_mode))
        for (FILE *hang; (hang = open_fault_file("hang")); fclose(hang)) usleep(5000);
    return syscall(SYS_write, fd, data, size);
}

int clock_gettime(clockid_t clock, struct timespec *time) {
    int result = syscall(SYS_clock_gettime, clock, time);
    FILE *file = clock == CLOCK_REALTIME ? open_fault_file("clock") : NULL;
    long offset_seconds;
    if (file && fscanf(file, "%ld", &offset_seconds) == 1) time->tv_sec += offset_seconds;
    if (file) fclose(file);
    return result;
}
