"""The scorecard's cases: the expected result, the options for the fault injection job, and its environment.

The expected result is the first finding with part of its evidence, or a status with fields of the summary.
"""

LIGHTNING = {"loop": "lightning"}
WORKER = {"workers": 1}


def create_case(name, expected, environment=None, **options):
    if "end" in expected and "leak" not in options["fault"]:
        options = {"seconds": 0.4} | options
    return name, expected, options, environment or {}


def expect_status(status, *, last=None, phrase="", **end):
    """`last` and `end` are subsets of the summary's fields. `phrase` is for what only the verdict states."""
    return {"status": status, "last": last or {}, "end": end, "phrase": phrase}


def expect_finding(kind, **evidence):
    return {"kind": kind, "evidence": evidence}


HEALTHY = {"status": "finished", "kind": None}

# The rules were written and corrected against these.
DEVELOPMENT_CASES = [
    create_case("healthy: plain loop", HEALTHY),
    create_case("healthy: Lightning, a worker", HEALTHY, model="conv", **LIGHTNING, **WORKER),
    create_case(
        "healthy: two threads, a slow first step", HEALTHY, fault="warm-up", size=4, threads=2, seconds=2.5
    ),
    create_case("healthy: bounded cache growth", HEALTHY, fault="cache", size=1.5, **LIGHTNING),
    create_case("healthy: sawtooth memory usage", HEALTHY, fault="sawtooth", size=3, model="attention"),
    create_case("healthy: two ranks", HEALTHY, {"ranks": 2}),
    create_case(
        "healthy: a cgroup full of page cache",
        HEALTHY,
        {"memory": 800, "cores": 2},
        fault="page cache",
        size=3,
    ),
    create_case("healthy: a busy GPU", HEALTHY, {"gpu": {}}, **WORKER, persistent=True),
    create_case(
        "slow data loading", expect_finding("input_bound"), fault="slow data", size=0.02, seconds=0.8
    ),
    create_case(
        "rare long data waits", expect_finding("input_bound"), fault="bursts", size=0.3, **LIGHTNING, **WORKER
    ),
    create_case(
        "slow checkpoints", expect_finding("slow_checkpoint"), fault="slow save", size=0.6, **LIGHTNING
    ),
    create_case("pauses between epochs", expect_finding("idle_gaps"), fault="pause", size=0.8),
    create_case(
        "slowdown from epoch 3",
        expect_finding("slowdown", epoch=3),
        fault="slowdown",
        size=0.02,
        fault_epoch=3,
    ),
    create_case(
        "a rank with a slow forward pass",
        expect_finding("straggler", rank=1),
        {"ranks": 2},
        fault="slow rank",
        size=0.02,
        rank=1,
    ),
    create_case("a hang", expect_finding("stall"), fault="hang", size=12, seconds=0.4, epochs=3, **LIGHTNING),
    create_case(
        "a leak in the trainer", expect_finding("memory_leak", where="trainer"), fault="leak", size=1
    ),
    create_case(
        "a leak in a worker",
        expect_finding("memory_leak", where="workers"),
        fault="worker leak",
        size=0.5,
        persistent=True,
        **WORKER,
        **LIGHTNING,
    ),
    create_case(
        "a leak on the GPU",
        expect_finding("memory_leak", where="gpu"),
        {"gpu": {}},
        fault="gpu leak",
        size=40,
    ),
    create_case(
        "near the memory limit",
        expect_finding("memory_pressure"),
        {"memory": 2500},
        fault="allocate",
        size=2050,
    ),
    create_case(
        "small shared memory",
        expect_finding("shm_full"),
        {"shm": 64, "timeout": 7},
        fault="large batches",
        size=30,
        workers=2,
    ),
    create_case(
        "disk filling up", expect_finding("disk_full"), {"disk": 128}, fault="writes", size=25, seconds=2
    ),
    create_case(
        "file descriptor leak",
        expect_finding("fd_limit"),
        {"files": 256},
        fault="descriptors",
        size=210,
        **LIGHTNING,
    ),
    create_case("CPU quota", expect_finding("cpu_throttled"), {"cores": 0.5}, seconds=0.6, **WORKER),
    create_case("too many threads", expect_finding("oversubscribed"), threads=16, seconds=0.6, model="conv"),
    create_case(
        "four competing processes", expect_finding("cpu_contention"), {"competing_processes": 4}, seconds=0.6
    ),
    create_case("an idle GPU", expect_finding("gpu_idle"), {"gpu": {"utilization": 0}}),
    create_case(
        "GPU thermal throttling",
        expect_finding("gpu_throttled"),
        {"gpu": {}},
        fault="gpu",
        size={"reasons": 0x40},
        **LIGHTNING,
    ),
    create_case(
        "full GPU memory",
        expect_finding("gpu_memory_full"),
        {"gpu": {}},
        fault="gpu",
        size={"used": 79 << 30},
        epochs=3,
    ),
    create_case("Xid 79", expect_finding("gpu_error"), {"gpu": {}}, fault="xid", size=79, epochs=3),
    create_case("a NaN loss", expect_finding("nonfinite_metric"), fault="nan", epochs=3),
    create_case(
        "an OOM kill",
        expect_status("out_of_memory", last={"epoch": 2, "phase": "train"}),
        {"memory": 1000},
        fault="allocate",
        size=2000,
    ),
    create_case(
        "a worker's OOM kill",
        expect_status("out_of_memory", phrase="loader worker"),
        {"memory": 1500},
        fault="worker leak",
        size=6,
        persistent=True,
        **WORKER,
    ),
    create_case(
        "SIGKILL",
        expect_status("killed", signal="SIGKILL"),
        {"memory": 4000},
        fault="signal",
        size=9,
        **LIGHTNING,
    ),
    create_case(
        "an exception",
        expect_status("failed", error="KeyError", last={"epoch": 2, "phase": "train"}),
        fault="raise",
    ),
    create_case(
        "CUDA out of memory",
        expect_status("failed", cause="gpu_out_of_memory"),
        fault="raise",
        size=1,
        **LIGHTNING,
    ),
    create_case(
        "a rank is killed",
        expect_status("killed", rank=1),
        {"ranks": 2},
        fault="signal",
        size=9,
        rank=1,
    ),
]

# Other models, loops, sizes and fault magnitudes. They were first run after the rules were written.
HELD_OUT_CASES = [
    create_case("healthy: attention, workers restarted each epoch", HEALTHY, model="attention", **WORKER),
    create_case(
        "healthy: a cold cache, many short epochs",
        HEALTHY,
        fault="cold cache",
        size=0.05,
        epochs=14,
        seconds=0.7,
    ),
    create_case(
        "healthy: one epoch, no validation",
        HEALTHY,
        epochs=1,
        seconds=10,
        validate=False,
        save=False,
        **LIGHTNING,
    ),
    create_case(
        "healthy: two Lightning ranks with batch norm", HEALTHY, {"ranks": 2}, model="conv", **LIGHTNING
    ),
    create_case(
        "healthy: ample CPU quota and memory limit",
        HEALTHY,
        {"cores": 2, "memory": 2000},
        batch=64,
        seconds=0.6,
        **WORKER,
    ),
    create_case(
        "slightly slow data loading",
        expect_finding("input_bound"),
        fault="slow data",
        size=0.009,
        model="conv",
        **LIGHTNING,
    ),
    create_case(
        "slow checkpoints, plain loop",
        expect_finding("slow_checkpoint"),
        fault="slow save",
        size=1.2,
        model="attention",
        seconds=0.6,
    ),
    create_case(
        "workers that start slowly",
        expect_finding("idle_gaps"),
        fault="slow worker start",
        size=0.7,
        **WORKER,
        **LIGHTNING,
    ),
    create_case(
        "slowdown from epoch 5 of 8",
        expect_finding("slowdown", epoch=5),
        fault="slowdown",
        size=0.015,
        fault_epoch=5,
        epochs=8,
        seconds=0.6,
        model="conv",
        **LIGHTNING,
    ),
    create_case(
        "a rank with slow data",
        expect_finding("straggler", rank=0),
        {"ranks": 2},
        fault="slow rank data",
        size=0.03,
        model="conv",
        seconds=0.6,
        **LIGHTNING,
    ),
    create_case(
        "one rank hangs",
        expect_finding("stall"),
        {"ranks": 2},
        fault="hang",
        size=12,
        rank=1,
        fault_epoch=1,
        epochs=2,
        seconds=0.5,
    ),
    create_case(
        "a small leak",
        expect_finding("memory_leak", where="trainer"),
        fault="leak",
        size=0.3,
        model="conv",
        **LIGHTNING,
    ),
    create_case(
        "a leak in two workers",
        expect_finding("memory_leak", where="workers"),
        fault="worker leak",
        size=2,
        workers=2,
        persistent=True,
        validate=False,
    ),
    create_case(
        "a leak that ends in an OOM kill",
        expect_finding("memory_leak") | expect_status("out_of_memory"),
        {"memory": 1200},
        fault="leak",
        size=3,
        **LIGHTNING,
    ),
    create_case(
        "CPU quota with four threads", expect_finding("cpu_throttled"), {"cores": 1}, threads=4, **LIGHTNING
    ),
    create_case(
        "eight threads",
        expect_finding("oversubscribed"),
        threads=8,
        seconds=0.6,
        model="attention",
        **LIGHTNING,
    ),
    create_case(
        "three competing processes, a worker",
        expect_finding("cpu_contention"),
        {"competing_processes": 3},
        seconds=0.6,
        model="conv",
        **WORKER,
    ),
    create_case("low GPU utilization", expect_finding("gpu_idle"), {"gpu": {"utilization": 9}}, **LIGHTNING),
    create_case(
        "a GPU is lost",
        expect_finding("gpu_error"),
        {"gpu": {}},
        fault="gpu",
        size={"all": 15},
        epochs=3,
        **LIGHTNING,
    ),
    create_case(
        "a NaN loss in Lightning",
        expect_finding("nonfinite_metric"),
        fault="nan",
        epochs=2,
        fault_epoch=1,
        **LIGHTNING,
    ),
    create_case(
        "a worker crashes",
        expect_status("failed", cause="worker_died"),
        fault="worker crash",
        **WORKER,
        **LIGHTNING,
    ),
    create_case(
        "a rank's OOM kill",
        expect_status("out_of_memory", rank=1),
        {"ranks": 2, "memory": 2000},
        fault="allocate",
        size=3000,
        rank=1,
        fault_epoch=1,
    ),
    create_case(
        "a segmentation fault",
        expect_status("killed", signal="SIGSEGV", last={"epoch": 1}),
        fault="signal",
        size=11,
        fault_epoch=1,
    ),
    create_case(
        "healthy: a large sawtooth in Lightning",
        HEALTHY,
        fault="sawtooth",
        size=6,
        epochs=6,
        seconds=0.8,
        **LIGHTNING,
    ),
    create_case(
        "healthy: a worker's cold cache, no checkpoints",
        HEALTHY,
        fault="cold cache",
        size=0.03,
        model="conv",
        save=False,
        **WORKER,
    ),
    create_case(
        "bursts of data waits, plain loop",
        expect_finding("input_bound"),
        fault="bursts",
        size=0.5,
        model="conv",
        seconds=0.8,
    ),
    create_case(
        "slowdown from epoch 2 of 6",
        expect_finding("slowdown", epoch=2),
        fault="slowdown",
        size=0.04,
        fault_epoch=2,
        epochs=6,
        seconds=0.5,
        model="attention",
    ),
    create_case(
        "a leak with the attention model",
        expect_finding("memory_leak", where="trainer"),
        fault="leak",
        size=0.7,
        model="attention",
        validate=False,
    ),
    create_case(
        "short pauses in Lightning",
        expect_finding("idle_gaps"),
        fault="pause",
        size=0.5,
        seconds=0.7,
        **LIGHTNING,
    ),
    create_case(
        "SIGABRT",
        expect_status("killed", signal="SIGABRT", last={"epoch": 3}),
        fault="signal",
        size=6,
        fault_epoch=3,
        model="conv",
    ),
]
