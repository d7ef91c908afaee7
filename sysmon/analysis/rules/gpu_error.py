"""A GPU of the job reports an error. Errors from before the run don't count."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from sysmon.analysis.model.finding import Finding, format_count
from sysmon.analysis.model.history import RunHistory
from sysmon.analysis.model.rule import Detector, Rule, Schedule
from sysmon.analysis.model.timeline_update import TimelineUpdate

if TYPE_CHECKING:
    from sysmon.schema.record_types.finding import Evidence
    from sysmon.schema.record_types.gpu import GpuSection, MigInstanceSection
    from sysmon.schema.record_types.literals import Severity

    class GpuErrorEvidence(Evidence, total=False):
        gpu: str | None
        fault: str | None
        xids: list[int]
        ecc_uncorrected_errors: int


_HARDWARE_FAULT_ADVICE = (
    "Move the job to another GPU, resume from a checkpoint saved before the error, and report the GPU to "
    "the administrator."
)
_UNRELIABLE_RESULTS_MESSAGE = "Results computed after the error may be incorrect."


class XidAction(NamedTuple):
    severity: Severity
    consequence: str
    advice: str


_REBOOT_NODE = XidAction(
    "critical", "The GPU has fallen off the bus.", "Reboot the node, and resume from an earlier checkpoint."
)
_RESET_GPU = XidAction(
    "critical",
    _UNRELIABLE_RESULTS_MESSAGE,
    "Reset the GPU (`nvidia-smi --gpu-reset`) or move the job to another one, and resume from an earlier "
    "checkpoint. Report the GPU if the error recurs.",
)
_CHECK_APPLICATION = XidAction(
    "warning",
    _UNRELIABLE_RESULTS_MESSAGE,
    "Check the application: the usual cause is an illegal memory access, such as an index out of range. "
    "Rerun with CUDA_LAUNCH_BLOCKING=1 or under `compute-sanitizer`.",
)
_RESTART_APPLICATION = XidAction(
    "warning",
    _UNRELIABLE_RESULTS_MESSAGE,
    "Restart the job from a checkpoint. Report the GPU if the error recurs.",
)
_KILL_SIDE_EFFECT = XidAction(
    "info", "It is a side effect of a process being killed while it used the GPU.", "No action is needed."
)
# In order of precedence, because one fault often raises further Xids of the later classes.
_ACTIONS = (_REBOOT_NODE, _RESET_GPU, _CHECK_APPLICATION, _RESTART_APPLICATION, _KILL_SIDE_EFFECT)

# The immediate actions of NVIDIA's Xid catalog. Any other Xid is treated as requiring a reset.
_IGNORED_XIDS = {14, 37, 38, 44, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 152, 153, 157, 160, 161}
_ACTION_BY_XID = {
    79: _REBOOT_NODE,
    # Xid 43 needs no action on the GPU, but it is the only one that a device-side assert raises.
    **dict.fromkeys((11, 13, 25, 31, 32, 43, 69, 80), _CHECK_APPLICATION),
    **dict.fromkeys((8, 39, 40, 41, 60, 68, 70, 71, 72, 75, 76, 77, 88, 89, 94, 139), _RESTART_APPLICATION),
    **dict.fromkeys((*range(82, 87), *range(96, 106), *range(126, 136)), _RESTART_APPLICATION),
    45: _KILL_SIDE_EFFECT,
}


class GpuErrorDetector(Detector):
    def __init__(self) -> None:
        # The counts by Xid in the first sample of each GPU and MIG instance, by UUID.
        self._baselines: dict[str | None, dict[str, int]] = {}

    def process_update(self, update: TimelineUpdate, history: RunHistory) -> None:
        record = update.record
        if history.is_sample_skipped or record["type"] != "snapshot":
            return
        for gpu in record["gpus"] or ():
            self._baselines.setdefault(gpu["uuid"], gpu.get("xid_errors") or {})
            for instance in gpu.get("mig_instances", ()):
                self._baselines.setdefault(instance["uuid"], instance.get("xid_errors") or {})

    def detect_finding(self, history: RunHistory) -> Finding | None:
        findings = [_check_gpu(gpu, self._get_new_xids(gpu)) for gpu in history.gpus]
        findings.append(_check_ecc_errors(history))
        return max(filter(None, findings), key=lambda finding: finding.severity_rank, default=None)

    def _get_new_xids(self, gpu: GpuSection) -> set[int]:
        """Return the Xids raised during the run on the whole GPU, or on one of the job's MIG instances."""
        devices: list[GpuSection | MigInstanceSection] = [gpu]
        devices += [instance for instance in gpu.get("mig_instances", ()) if instance["in_job"]]
        xids = set()
        for device in devices:
            baseline = self._baselines.get(device["uuid"])
            if baseline is None:
                continue
            for xid, count in (device.get("xid_errors") or {}).items():
                if count > baseline.get(xid, 0):
                    xids.add(int(xid))
        return xids


def _check_gpu(gpu: GpuSection, new_xids: set[int]) -> Finding | None:
    xids = sorted(new_xids - _IGNORED_XIDS)
    if not gpu["fault"] and not xids:
        return None
    name = f"GPU {gpu['index']}"
    evidence: GpuErrorEvidence = {"gpu": gpu["uuid"], "fault": gpu["fault"], "xids": xids}
    if gpu["fault"]:
        state = "has fallen off the bus" if gpu["fault"] == "lost" else "needs a reset"
        message = f"{name} {state}, and cannot run any more work."
        return Finding(RULE.kind, "critical", message, _HARDWARE_FAULT_ADVICE, evidence)
    action = min((_ACTION_BY_XID.get(xid, _RESET_GPU) for xid in xids), key=_ACTIONS.index)
    message = f"The driver reported Xid {', '.join(map(str, xids))} on {name}. {action.consequence}"
    return Finding(RULE.kind, action.severity, message, action.advice, evidence)


def _check_ecc_errors(history: RunHistory) -> Finding | None:
    error_count = history.snapshot_job.get("gpu_ecc_uncorrected_errors")
    if not error_count:
        return None
    message = (
        f"The job's GPUs reported {format_count(error_count, 'uncorrected ECC error')}. "
        f"{_UNRELIABLE_RESULTS_MESSAGE}"
    )
    evidence: GpuErrorEvidence = {"ecc_uncorrected_errors": error_count}
    return Finding(RULE.kind, "critical", message, _HARDWARE_FAULT_ADVICE, evidence)


RULE = Rule(
    kind="gpu_error",
    description="A GPU of the job is lost, needs a reset, or has a new Xid or uncorrected ECC error.",
    schedule=Schedule.EVERY_SAMPLE,
    detector=GpuErrorDetector,
    thresholds={},
    symptoms=("stall", "nonfinite_metric", "gpu_idle"),
)
