"""The Kubernetes example: schema validation, and a pod that is emulated with `unshare`."""

import shlex
import stat
import sys
from pathlib import Path

import kubernetes_validate
import psutil
import pytest
import yaml

from tests.support.sandbox import ROOT, SYSMON, wait_until

JOB_MANIFEST = yaml.safe_load((ROOT / "service/kubernetes/job.yaml").read_text())
POD_SPEC = JOB_MANIFEST["spec"]["template"]["spec"]
[SIDECAR_SPEC] = POD_SPEC["initContainers"]
[TRAINER_SPEC] = POD_SPEC["containers"]
TRAINING_SCRIPT = """
    with sysmon.Run("net") as run, run.epoch(1), run.phase("train"):
        buffers = [bytearray(b"x") * (80 << 20)]
        print(run.emit("mark", wait=True))
        input()
        while True:
            buffers.append(bytearray(b"x") * (10 << 20))
"""


def test_manifest_matches_kubernetes_schema():
    assert kubernetes_validate.validate(JOB_MANIFEST, "1.33", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(
            JOB_MANIFEST | {"spec": JOB_MANIFEST["spec"] | {"backofLimit": 0}}, "1.33", strict=True
        )


def get_expose_commands(directories):
    """Return mount commands that let any user reach `directories`, which may be in root's private home."""
    ancestors = {ancestor for directory in directories for ancestor in directory.parents}
    private_ancestors = {ancestor for ancestor in ancestors if not ancestor.stat().st_mode & stat.S_IXOTH}
    quoted_paths = list(enumerate(shlex.quote(str(directory)) for directory in directories))
    save_commands = [
        f"mkdir /run/{index} && mount --rbind {path} /run/{index}" for index, path in quoted_paths
    ]
    mask_commands = [
        f"mount -t tmpfs none {shlex.quote(str(ancestor))}"
        for ancestor in sorted(private_ancestors, reverse=True)
    ]
    restore_commands = [
        f"mkdir -p {path} && mount --rbind /run/{index} {path}" for index, path in quoted_paths
    ]
    return save_commands + mask_commands + restore_commands


def start_container(sandbox, pod, cgroup_prefix, spec, command):
    """Run `command` in new mount and cgroup namespaces. Volumes are mounted under a private /run."""
    security = POD_SPEC["securityContext"]
    shell_commands = [
        "mount -t tmpfs none /run",
        "mount -t tmpfs -o size=64m none /dev/shm",
        "mount -t proc proc /proc",
    ]
    shell_commands += get_expose_commands([Path(sys.base_prefix), Path(sys.prefix), ROOT])
    for mount in spec["volumeMounts"]:
        mount_path = mount["mountPath"].replace("/recordings", "/run/recordings")
        shell_commands += [
            f"mkdir -p {mount_path}",
            f"mount --bind {sandbox.directory}/volumes/{mount['name']} {mount_path}",
        ]
    shell_commands.append("mount -t tmpfs none /sys/fs/cgroup")
    hierarchies = [
        partition for partition in psutil.disk_partitions(all=True) if partition.fstype.startswith("cgroup")
    ]
    for partition in hierarchies:
        shell_commands += [
            f"mkdir -p {partition.mountpoint}",
            f"mount -t {partition.fstype} -o {partition.opts} none {partition.mountpoint}",
        ]
    if spec["securityContext"].get("readOnlyRootFilesystem"):
        shell_commands.append("mount -o remount,bind,ro /")
    user_options = f"--reuid {security['runAsUser']} --regid {security['runAsGroup']} --clear-groups"
    shell_commands.append(
        f"exec setpriv {user_options} --no-new-privs --bounding-set -all {shlex.join(command)}"
    )
    namespace_prefix = [
        "nsenter",
        f"--pid=/proc/{pod.pid}/ns/pid_for_children",
        *cgroup_prefix,
        "unshare",
        "--mount",
        "--cgroup",
    ]
    env = {variable["name"]: variable["value"] for variable in spec["env"]}
    return sandbox.spawn(*namespace_prefix, "sh", "-ec", "\n".join(shell_commands), env=env)


@pytest.mark.root
def test_unprivileged_sidecar_reports_trainer_limits_and_oom_kill(sandbox, cgroups):
    for volume in POD_SPEC["volumes"]:
        directory = sandbox.directory / "volumes" / volume["name"]
        directory.mkdir(parents=True)
        directory.chmod(0o777)
    pod = sandbox.spawn("unshare", "--pid", "--fork", "--kill-child", "sh", "-c", "echo up; exec cat")
    pod.stdout.readline()
    arguments = [
        argument.replace("/recordings/{host}", "/run/recordings/pod") for argument in SIDECAR_SPEC["args"]
    ]
    sidecar = start_container(
        sandbox,
        pod,
        cgroups.create_cgroup("pod/sysmon", memory=192 << 20),
        SIDECAR_SPEC,
        [*SYSMON, *arguments],
    )
    assert "listening at /run/sysmon/sysmon.sock" in sidecar.stderr.readline()
    sandbox.recording_path = sandbox.directory / "volumes/recordings/pod.json"
    trainer_cgroup_prefix = cgroups.create_cgroup("pod/trainer", cores=1.5, memory=300 << 20)
    trainer = start_container(
        sandbox, pod, trainer_cgroup_prefix, TRAINER_SPEC, sandbox.write_script(TRAINING_SCRIPT)
    )
    assert trainer.stdout.readline() == "True\n", trainer.stderr.read()
    job = sandbox.wait_for_interval_snapshot(run="net")["job"]
    assert (job["memory_limit_bytes"], job["cpu_quota_cores"], job["processes"]) == (300 << 20, 1.5, 1)
    assert job["memory_bytes"] > 80 << 20
    assert job["read_bytes"] > 0
    trainer.communicate("\n")
    assert wait_until(lambda: sandbox.read_records("summary", scope="run"))[0]["status"] == "out_of_memory"
