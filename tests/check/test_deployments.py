import pytest

from stallscope.harness.check import check_model
from stallscope.harness.check.gpus import resolve_gpu
from stallscope.scenarios.models.geometry import load_presets


def list_checks(results):
    return [result.check for result in results]


@pytest.mark.parametrize("preset", load_presets())
def test_no_preset_has_a_finding_on_an_h200_unless_its_kv_cannot_fit(preset):
    expected = ["kv-memory"] if preset == "llama-4-scout" else []
    assert list_checks(check_model(preset, gpu="NVIDIA H200").findings) == expected
    assert check_model(preset).findings == ()


def test_checks_with_unknown_inputs_are_not_evaluated():
    report = check_model("gemma-4-31b", engine="vllm==0.19.1")
    assert list_checks(report.not_evaluated) == ["admission-wall", "pool-size", "kv-memory"]
    assert not {"admission-wall", "null-block", "kv-memory"} & set(list_checks(report.passed))


def test_the_whole_gpu_bounds_the_pool_but_proves_no_pass():
    report = check_model("gpt-oss-20b", engine="vllm==0.19.1", gpu="h200")
    assert list_checks(report.not_evaluated) == ["admission-wall", "pool-size"]
    assert "admission-wall" in list_checks(
        check_model("gemma-4-31b", engine="vllm==0.19.1", gpu="h200").findings
    )


@pytest.mark.parametrize(("kv_dtype", "block_count"), [("auto", 20_480), ("fp8", 40_960)])
def test_the_pool_is_sized_from_the_memory(kv_dtype, block_count):
    # A block of 16 tokens takes 2 MiB in Llama 3.1 8B.
    report = check_model("llama-3.1-8b", kv_memory_gib="40GB", kv_dtype=kv_dtype)
    assert report.passed[0].figures["pool_blocks"] == block_count


def test_asynchronous_scheduling_needs_a_larger_pool():
    assert list_checks(check_model("gemma-4-31b", pool_blocks=11_078).findings) == ["pool-size"]
    assert check_model("gemma-4-31b", pool_blocks=11_078, async_scheduling=False).findings == ()
    assert check_model("gemma-4-31b", pool_blocks=11_078, engine="vllm==0.25.1").findings == ()


@pytest.mark.parametrize(("block_size", "minimum"), [(1, 131_073), (256, 513), (544, 242)])
def test_any_block_size_is_accepted(block_size, minimum):
    report = check_model("llama-3.1-8b", block_size=block_size, engine="vllm==0.20")
    assert (report.minimum_pool_blocks, report.findings) == ({"shared": minimum}, ())


@pytest.mark.parametrize(
    ("engine", "is_affected"),
    [
        ("vllm==0.18.1", False),
        ("VLLM == v0.19.0rc1", True),
        ("vllm==0.19.1+cu130", True),
        ("vllm==0.20.0", False),
        ("vllm==0.1.dev123+gabc", False),
        ("vllm", False),
    ],
)
def test_the_admission_bug_fails_only_its_versions(engine, is_affected):
    report = check_model("gemma-4-31b", engine=engine, pool_blocks="16K")
    assert ("admission-wall" in list_checks(report.findings)) == is_affected
    assert ("admission-wall" in list_checks(report.known_bugs)) != is_affected


def test_the_tile_bug_fails_only_bidirectional_models():
    settings = {"engine": "vllm==0.32.0", "gpu": "l40s"}
    assert "tile-overflow" in list_checks(check_model("embeddinggemma-2", **settings).findings)
    assert "tile-overflow" in list_checks(check_model("gemma-4-e4b", **settings).known_bugs)


@pytest.mark.parametrize(
    ("name", "capability", "memory_gib"),
    [
        ("NVIDIA H100 80GB HBM3", 90, 80),
        ("NVIDIA H100 NVL", 90, 94),
        ("NVIDIA H200 NVL", 90, 141),
        ("NVIDIA H20-3e", 90, 141),
        ("NVIDIA A100-SXM4-40GB", 80, 40),
        ("NVIDIA A100 80GB PCIe", 80, 80),
        ("NVIDIA GeForce RTX 5090", 120, 32),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", 120, 96),
        ("NVIDIA RTX 6000 Ada Generation", 89, 48),
        ("NVIDIA GH200 480GB", 90, 96),
        ("NVIDIA A10G", 86, 24),
        ("a100-40gb", 80, 40),
        ("rtx4090", 89, 24),
        ("4090", 89, 24),
        ("A6000", 86, 48),
        ("sm90a", 90, None),
        ("sm_120", 120, None),
    ],
)
def test_gpu_names(name, capability, memory_gib):
    assert resolve_gpu(name)[1:] == (capability, memory_gib)
