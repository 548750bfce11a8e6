// Preloaded into a run, to watch and disturb what its coordinator does to the state folder.
//
//   FAULT_LOG    a file that gets a line for each call
//   FAULT_FULL   while this file exists, writes fail with ENOSPC
//   FAULT_STALL  while this file exists, a sync of the log waits
//   FAULT_AFTER  the start of a file name; calls are counted from the first write to such a file
//   FAULT_KILL   the process is killed before the call with this number, from 0
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int is_coordinator;

__attribute__((constructor)) static void start(int argc, char **argv) {
    is_coordinator = argc > 1 && strcmp(argv[1], "coordinator") == 0;
}

static void note(const char *call, const char *name) {
    if (!getenv("FAULT_LOG")) return;
    char line[512];
    int log = open(getenv("FAULT_LOG"), O_WRONLY | O_APPEND | O_CREAT, 0600);
    syscall(SYS_write, log, line, snprintf(line, sizeof line, "%s %.400s\n", call, name));
    close(log);
}

// Says whether the call should fail for want of room.
static int before(const char *call, const char *path) {
    static int counted = -1;
    if (!is_coordinator || !strstr(path, "/.state")) return 0;
    const char *name = strrchr(path, '/') + 1, *after = getenv("FAULT_AFTER");
    int writes = strcmp(call, "write") == 0;
    if (counted >= 0 || (writes && after && strncmp(name, after, strlen(after)) == 0)) counted++;
    if (getenv("FAULT_KILL") && counted == atoi(getenv("FAULT_KILL"))) {
        note("kill", name);
        raise(SIGKILL);
    }
    note(call, name);
    const char *stall = strcmp(call, "sync") || strcmp(name, "log.sqlite") ? NULL : getenv("FAULT_STALL");
    if (stall && access(stall, F_OK) == 0) note("stall", name);
    while (stall && access(stall, F_OK) == 0) usleep(10000);
    if (!writes || !getenv("FAULT_FULL") || access(getenv("FAULT_FULL"), F_OK) != 0) return 0;
    errno = ENOSPC;
    return 1;
}

static int before_on(const char *call, int file) {
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    return is_coordinator && readlink(link, path, sizeof path - 1) > 0 && before(call, path);
}

ssize_t write(int file, const void *data, size_t size) {
    return before_on("write", file) ? -1 : syscall(SYS_write, file, data, size);
}

ssize_t pwrite64(int file, const void *data, size_t size, off64_t at) {
    return before_on("write", file) ? -1 : REAL(pwrite64)(file, data, size, at);
}

int fsync(int file) { return before_on("sync", file) ? -1 : REAL(fsync)(file); }
int fdatasync(int file) { return before_on("sync", file) ? -1 : REAL(fdatasync)(file); }
int rename(const char *from, const char *to) { return before("rename", to) ? -1 : REAL(rename)(from, to); }
int unlink(const char *path) { return before("remove", path) ? -1 : REAL(unlink)(path); }
