/* A fake libnvidia-ml.so.1, configured through the directory that FAKE_NVML names.
 *
 * Each file there is one setting, which is read again at every call. "0.power" is GPU 0's power.
 * A file named after a function injects a fault: an NVML error code, "hang", "crash", or "slow", which
 * makes every second call take 0.4 s. "1.nvmlDeviceGetName" does the same for GPU 1 only, and "1.all"
 * for all of its calls. Each call is appended to the file "calls".
 *
 * "0.processes" contains pairs of pid and bytes. "events" is a log of GPU index, Xid and GPU instance id.
 * "0.field_197" is a field's counter, which increases by "0.field_197_rate" per second and has the type
 * "0.field_197_type". "0.gpm_2" is a profiling metric, and "0.gpm" is whether the GPU supports those.
 */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

typedef unsigned long long u64;
typedef void *handle; /* A device's number plus one. MIG instance i of GPU g is device 100 * (g + 1) + i. */
enum { OK = 0, INVALID = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, TIMEOUT = 10 };
#define NONE ((handle)0)

static const char *get_setting_path(handle device, const char *key) {
    static char path[4096];
    if (device) snprintf(path, sizeof path, "%s/%d.%s", getenv("FAKE_NVML"), (int)(intptr_t)device - 1, key);
    else snprintf(path, sizeof path, "%s/%s", getenv("FAKE_NVML"), key);
    return path;
}

static int read_text(handle device, const char *key, char *out, size_t size) {
    FILE *file = fopen(get_setting_path(device, key), "r");
    if (!file) return NOT_SUPPORTED;
    out[fread(out, 1, size - 1, file)] = 0;
    fclose(file);
    return OK;
}

static int read_u64(handle device, const char *key, u64 *out) {
    char digits[32];
    if (read_text(device, key, digits, sizeof digits)) return NOT_SUPPORTED;
    *out = strtoull(digits, NULL, 0);
    return OK;
}

static int read_u32(handle device, const char *key, unsigned *out) {
    u64 value = 0;
    int status = read_u64(device, key, &value);
    *out = value;
    return status;
}

static int log_call_and_inject_fault(const char *function, handle device) {
    char fault[32];
    FILE *calls = fopen(get_setting_path(NONE, "calls"), "a");
    if (calls) fprintf(calls, "%s %d\n", function, getpid()), fclose(calls);
    if (read_text(device, function, fault, sizeof fault) &&
        read_text(NONE, function, fault, sizeof fault) &&
        read_text(device, "all", fault, sizeof fault))
        return OK;
    if (!strcmp(fault, "crash")) raise(SIGSEGV);
    while (!strcmp(fault, "hang")) pause();
    static int slow_call_count;
    if (!strcmp(fault, "slow") && slow_call_count++ % 2) usleep(400000);
    return atoi(fault);
}

#define ENTER(device) \
    do { \
        int status = log_call_and_inject_fault(__func__, device); \
        if (status) return status; \
    } while (0)
#define NUMBER_GETTER(function, type, reader, key) \
    int function(handle device, type *out) { ENTER(device); return reader(device, key, out); }
#define STRING_GETTER(function, key) \
    int function(handle device, char *out, unsigned size) { \
        ENTER(device); \
        return read_text(device, key, out, size); \
    }

int nvmlInitWithFlags(unsigned flags) {
    puts("A banner, like the one that NVIDIA's stub library prints.");
    fflush(stdout);
    ENTER(NONE);
    return OK;
}
const char *nvmlErrorString(int code) { return "Fake NVML error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) {
    ENTER(NONE);
    return read_text(NONE, "driver", out, size);
}
int nvmlSystemGetCudaDriverVersion(unsigned *out) { ENTER(NONE); return read_u32(NONE, "cuda", out); }
int nvmlDeviceGetCount_v2(unsigned *out) { ENTER(NONE); return read_u32(NONE, "count", out); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, handle *out) {
    ENTER(*out = (handle)(intptr_t)(index + 1));
    return OK;
}

STRING_GETTER(nvmlDeviceGetUUID, "uuid")
STRING_GETTER(nvmlDeviceGetName, "name")
NUMBER_GETTER(nvmlDeviceGetPowerUsage, unsigned, read_u32, "power")
NUMBER_GETTER(nvmlDeviceGetEnforcedPowerLimit, unsigned, read_u32, "power_limit")
NUMBER_GETTER(nvmlDeviceGetTotalEnergyConsumption, u64, read_u64, "energy")

int nvmlDeviceGetPciInfo_v3(handle device, struct { char legacy[16]; unsigned ids[5]; char bus[32]; } *out) {
    ENTER(device);
    return read_text(device, "pci", out->bus, sizeof out->bus);
}

int nvmlDeviceGetUtilizationRates(handle device, unsigned out[2]) {
    ENTER(device);
    read_u32(device, "bus", &out[1]);
    return read_u32(device, "utilization", &out[0]);
}

int nvmlDeviceGetMemoryInfo_v2(handle device, struct { unsigned version; u64 total, reserved, free, used; } *out) {
    ENTER(device);
    read_u64(device, "used", &out->used);
    read_u64(device, "reserved", &out->reserved);
    return read_u64(device, "total", &out->total);
}

int nvmlDeviceGetMemoryInfo(handle device, struct { u64 total, free, used; } *out) {
    u64 reserved = 0;
    ENTER(device);
    read_u64(device, "used", &out->used);
    read_u64(device, "reserved", &reserved);
    out->used += reserved;
    return read_u64(device, "total", &out->total);
}

int nvmlDeviceGetTemperatureV(handle device, unsigned out[3]) {
    ENTER(device);
    return read_u32(device, "temperature", &out[2]);
}

int nvmlDeviceGetTemperature(handle device, unsigned sensor, unsigned *out) {
    ENTER(device);
    return read_u32(device, "temperature", out);
}

int nvmlDeviceGetClockInfo(handle device, unsigned clock, unsigned *out) {
    ENTER(device);
    return read_u32(device, clock == 1 ? "sm_clock" : clock == 2 ? "memory_clock" : "other_clock", out);
}

NUMBER_GETTER(nvmlDeviceGetGpuInstanceId, unsigned, read_u32, "gpu_instance_id")
NUMBER_GETTER(nvmlDeviceGetComputeInstanceId, unsigned, read_u32, "compute_instance_id")
NUMBER_GETTER(nvmlDeviceGetMinorNumber, unsigned, read_u32, "minor")
NUMBER_GETTER(nvmlDeviceGetMaxMigDeviceCount, unsigned, read_u32, "slots")
NUMBER_GETTER(nvmlDeviceGetCurrentClocksEventReasons, u64, read_u64, "reasons")
NUMBER_GETTER(nvmlDeviceGetCurrentClocksThrottleReasons, u64, read_u64, "reasons")
NUMBER_GETTER(nvmlDeviceGetSupportedEventTypes, u64, read_u64, "event_types")

int nvmlDeviceGetTotalEccErrors(handle device, unsigned uncorrected, unsigned lifetime, u64 *out) {
    ENTER(device);
    return read_u64(device, lifetime ? "ecc_lifetime" : uncorrected ? "ecc_uncorrected" : "ecc_corrected", out);
}

int nvmlDeviceGetMigMode(handle device, unsigned *current, unsigned *pending) {
    ENTER(device);
    read_u32(device, "mig_pending", pending);
    return read_u32(device, "mig", current);
}

int nvmlDeviceGetMigDeviceHandleByIndex(handle device, unsigned slot, handle *out) {
    char uuid[96];
    ENTER(device);
    *out = (handle)(100 * (intptr_t)device + slot + 1);
    return read_text(*out, "uuid", uuid, sizeof uuid) ? NOT_FOUND : OK;
}

struct process { unsigned pid; u64 bytes; unsigned gpu_instance, compute_instance; };

int nvmlDeviceGetComputeRunningProcesses_v3(handle device, unsigned *count, struct process *out) {
    char list[4096];
    struct process entry = {0};
    unsigned capacity = *count;
    int length;
    ENTER(device);
    if (read_text(device, "processes", list, sizeof list)) return NOT_SUPPORTED;
    *count = 0;
    for (char *cursor = list; sscanf(cursor, "%u %llu%n", &entry.pid, &entry.bytes, &length) == 2; cursor += length)
        if (++*count <= capacity) out[*count - 1] = entry;
    return *count > capacity ? TOO_SMALL : OK;
}

/* The real function sleeps for 20 ms. It is defined so that a call would be logged in "calls". */
int nvmlDeviceGetPcieThroughput(handle device, unsigned direction, unsigned *out) {
    ENTER(device);
    return OK;
}

static double get_monotonic_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static const char *format_key(const char *format, unsigned number) {
    static char key[64];
    snprintf(key, sizeof key, format, number);
    return key;
}

struct field { unsigned id, scope; int64_t time, latency; unsigned type, status; u64 value; };

int nvmlDeviceGetFieldValues(handle device, int count, struct field *fields) {
    ENTER(device);
    for (struct field *field = fields; field < fields + count; field++) {
        u64 rate = 0, type = 3;
        read_u64(device, format_key("field_%u_rate", field->id), &rate);
        read_u64(device, format_key("field_%u_type", field->id), &type);
        field->type = type;
        field->status = read_u64(device, format_key("field_%u", field->id), &field->value);
        field->value += (u64)(rate * get_monotonic_seconds());
        int is_single_link = (field->id == 138 || field->id == 139) && field->scope != 0xFFFFFFFF;
        if (is_single_link) field->value /= 4; /* The GPU has four NVLinks. */
    }
    return OK;
}

static FILE *events;
static char registered[64];

int nvmlEventSetCreate(void **set) {
    ENTER(NONE);
    *set = events = fopen(get_setting_path(NONE, "events"), "a+");
    if (!events) return NOT_SUPPORTED;
    fseek(events, 0, SEEK_END);
    return OK;
}

int nvmlDeviceRegisterEvents(handle device, u64 types, void *set) {
    u64 supported = 0;
    ENTER(device);
    read_u64(device, "event_types", &supported);
    if (types & ~supported) return NOT_SUPPORTED;
    registered[(intptr_t)device - 1] = types & 8;
    return OK;
}

int nvmlEventSetWait_v2(void *set, struct { handle device; u64 type, data; unsigned ids[2]; } *out, unsigned ms) {
    int index;
    ENTER(NONE);
    if (ms) log_call_and_inject_fault("sleep", NONE);
    clearerr(events);
    while (fscanf(events, "%d %llu %u", &index, &out->data, &out->ids[0]) == 3) {
        out->ids[1] = out->ids[0] == UINT32_MAX ? UINT32_MAX : 0;
        out->device = (handle)(intptr_t)(index + 1);
        out->type = 8;
        if (registered[index]) return OK;
    }
    return TIMEOUT;
}

struct sample { handle device; double time; };
struct metric { unsigned id, status; double value; char *names[3]; };
struct request { unsigned version, count; struct sample *first, *second; struct metric metrics[]; };

int nvmlGpmQueryDeviceSupport(handle device, unsigned out[2]) {
    ENTER(device);
    read_u32(device, "gpm", &out[1]);
    return OK;
}

int nvmlGpmSampleAlloc(struct sample **out) {
    ENTER(NONE);
    *out = calloc(1, sizeof **out);
    return OK;
}

int nvmlGpmSampleGet(handle device, struct sample *out) {
    ENTER(device);
    *out = (struct sample){device, get_monotonic_seconds()};
    return OK;
}

int nvmlGpmMetricsGet(struct request *request) {
    handle device = request->second->device;
    char digits[32];
    ENTER(device);
    if (request->version != 1 || request->first->device != device) return INVALID;
    if (request->second->time - request->first->time <= 0.1) return INVALID;
    for (struct metric *metric = request->metrics; metric < request->metrics + request->count; metric++) {
        metric->status = read_text(device, format_key("gpm_%u", metric->id), digits, sizeof digits);
        metric->value = metric->status ? 0 : atof(digits);
    }
    return OK;
}
