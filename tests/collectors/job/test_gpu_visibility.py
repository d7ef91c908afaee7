"""Resolution of visible GPUs from device nodes and CUDA_VISIBLE_DEVICES or its ROCm equivalents."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sysmon.collectors.gpu.device_info import AMD, NVIDIA, GpuInfo
from sysmon.collectors.job.gpu_visibility import resolve_visible_gpus
from sysmon.protocol.gpu_environment import GpuEnvironment

A, B, C = "GPU-aa11", "GPU-ab22", "GPU-cc33"
IDENTICAL_GPUS = [GpuInfo(uuid, NVIDIA, "H100") for uuid in (A, B, C)]
MIXED_GPUS = [GpuInfo(A, NVIDIA, "T400"), *IDENTICAL_GPUS[1:]]
MIG_GPUS = [IDENTICAL_GPUS[0]._replace(mig_uuids=("MIG-11", "MIG-22")), *IDENTICAL_GPUS[1:]]
GPUS_WITH_NODES = [
    gpu_info._replace(device_node=f"nvidia{minor}")
    for gpu_info, minor in zip(IDENTICAL_GPUS, (2, 0, 1), strict=True)
]
AMD_GPUS = [GpuInfo(f"GPU-{index}f", AMD, f"Radeon {index}") for index in range(3)]
GPU_WITHOUT_UUID = GpuInfo("", NVIDIA, None)


def test_gpus_are_visible_but_unassigned_without_device_list():
    assert resolve_visible_gpus(GpuEnvironment(), IDENTICAL_GPUS) == ({A, B, C}, False)


@pytest.mark.parametrize(
    ("text", "uuids"),
    [
        ("", []),
        ("-1", []),
        ("1,0", [A, B]),
        (" 2, +0", [A, C]),
        ("0,2,-1,1", [A, C]),
        ("1,7,0", [B]),
        ("1,,0", [B]),
        ("1gpu2,2ampere", [B, C]),
        ("0,1,0", []),
        (C, [C]),
        ("GPU-c,GPU-AB", [B, C]),
        ("GPU-a", []),
        ("GPU-", []),
        ("GPU-cc,GPU-dd,GPU-aa", [C]),
        ("NoDevFiles", []),
        ("\N{ARABIC-INDIC DIGIT ONE}", []),
        pytest.param("9" * 5000, [], id="huge"),
    ],
)
def test_device_list_is_parsed_like_cuda(text, uuids):
    assert resolve_visible_gpus(GpuEnvironment(text), IDENTICAL_GPUS) == (set(uuids), True)


@pytest.mark.parametrize(
    ("text", "uuids"),
    [("MIG-22", {"MIG-22"}), (f"MIG-{A}/1/0", {A}), (f"MIG-{A}/1/0,MIG-{A}/2/0", {A}), ("MIG-33", set())],
)
def test_mig_id_selects_instance_and_legacy_form_selects_gpu(text, uuids):
    assert resolve_visible_gpus(GpuEnvironment(text), MIG_GPUS)[0] == uuids


@given(
    st.text() | st.text("0123,-/ GPUMIac"),
    st.sampled_from([IDENTICAL_GPUS, MIG_GPUS, AMD_GPUS, [GPU_WITHOUT_UUID, *MIXED_GPUS]]),
)
def test_arbitrary_text_selects_only_existing_devices(text, gpu_infos):
    existing_uuids = {uuid for gpu_info in gpu_infos for uuid in (gpu_info.uuid, *gpu_info.mig_uuids) if uuid}
    assert (resolve_visible_gpus(GpuEnvironment(text, rocr=text), gpu_infos)[0] or set()) <= existing_uuids


@pytest.mark.parametrize(
    "gpu_infos", [MIXED_GPUS, MIG_GPUS, [GPU_WITHOUT_UUID, *IDENTICAL_GPUS]], ids=["mixed", "mig", "no_uuid"]
)
@pytest.mark.parametrize("text", ["0", f"{C},0"])
def test_index_is_not_resolved_when_cuda_order_is_unknown(gpu_infos, text):
    assert resolve_visible_gpus(GpuEnvironment(text), gpu_infos)[0] is None


@pytest.mark.parametrize(
    ("environment", "uuids"),
    [
        (GpuEnvironment("0", pci_order=True), {A}),
        (GpuEnvironment(B), {B}),
        (GpuEnvironment("2,1,0"), {A, B, C}),
    ],
)
def test_mixed_models_are_resolved_when_speed_order_is_irrelevant(environment, uuids):
    assert resolve_visible_gpus(environment, MIXED_GPUS)[0] == uuids


def test_restricted_device_nodes_count_as_assignment():
    assert resolve_visible_gpus(GpuEnvironment(devices=("nvidia0",)), GPUS_WITH_NODES) == ({B}, True)


def test_container_without_device_nodes_has_no_gpu():
    assert resolve_visible_gpus(GpuEnvironment(), GPUS_WITH_NODES) == (set(), True)


def test_indexes_count_only_accessible_gpus():
    assert resolve_visible_gpus(GpuEnvironment("1", devices=("nvidia0", "nvidia1")), GPUS_WITH_NODES)[0] == {
        C
    }


def test_inaccessible_gpu_without_uuid_does_not_shift_indexes():
    assert resolve_visible_gpus(
        GpuEnvironment("0", devices=("nvidia0", "nvidia1")), [GPU_WITHOUT_UUID, *GPUS_WITH_NODES[1:]]
    )[0] == {B}


@pytest.mark.parametrize(
    ("environment", "uuid"),
    [
        (GpuEnvironment(cuda="1"), "GPU-1f"),
        (GpuEnvironment(cuda="1", hip="2"), "GPU-2f"),
        (GpuEnvironment(rocr="2,1", hip="0"), "GPU-2f"),
        (GpuEnvironment(rocr="GPU-0F"), "GPU-0f"),
    ],
)
def test_hip_list_selects_within_rocr_list(environment, uuid):
    assert resolve_visible_gpus(environment, AMD_GPUS) == ({uuid}, True)


def test_index_is_not_resolved_on_amd_gpus_with_compute_partitions():
    gpu_infos = [gpu_info._replace(has_compute_partitions=True) for gpu_info in AMD_GPUS]
    assert resolve_visible_gpus(GpuEnvironment(hip="1"), gpu_infos)[0] is None


@pytest.mark.parametrize(
    ("environment", "uuid"),
    [
        (GpuEnvironment(), A),
        (GpuEnvironment("0"), A),
        (GpuEnvironment("0", rocr="0"), A),
        (GpuEnvironment(hip="0"), "GPU-0f"),
    ],
)
def test_amd_gpu_on_nvidia_host_is_selected_only_on_request(environment, uuid):
    assert resolve_visible_gpus(environment, [IDENTICAL_GPUS[0], AMD_GPUS[0]])[0] == {uuid}
