"""One module per finding kind. To add a rule, write a module that exports `RULE`, and list it below."""

from importlib import import_module

from sysmon.analysis.model.rule import Rule

# Findings of equal severity are shown in this order, so a cause must precede its symptoms.
_MODULE_NAMES = (
    "gpu_error",
    "memory_leak",
    "shm_full",
    "disk_full",
    "fd_limit",
    "memory_pressure",
    "gpu_memory_full",
    "nonfinite_metric",
    "stall",
    "cpu_throttled",
    "cpu_contention",
    "oversubscribed",
    "gpu_throttled",
    "straggler",
    "input_bound",
    "slow_checkpoint",
    "idle_gaps",
    "slowdown",
    "gpu_idle",
)

RULES: dict[str, Rule] = {
    rule.kind: rule for rule in (import_module(f"{__name__}.{name}").RULE for name in _MODULE_NAMES)
}
