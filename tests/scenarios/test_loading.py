import pytest

from stallscope.scenarios.cases import expand_scenario
from stallscope.scenarios.catalog import expand_suite, list_built_in, list_reproductions
from stallscope.scenarios.errors import InputError
from stallscope.scenarios.loader import load_scenario
from stallscope.scenarios.models.geometry import load_presets
from stallscope.scenarios.schema import MAX_LENGTHS, MODES
from stallscope.scenarios.yaml_file import MAX_BYTES

TWO_DEVICES = """
model: gemma-4-31b
tokens: [64K]
engine: {block_size: 32, token_budget: 2K}
cpu:
  model: tiny
  tokens: 4K
  engine: {token_budget: 512}
"""

HYBRID_FAULTS = {"preempt-hybrid": "preempt-loop", "zero-token-hybrid": "zero-token-chunk"}


@pytest.fixture
def load_text(tmp_path):
    def write_and_load(text, overrides=None, name="mine.yaml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_scenario(str(tmp_path / name), overrides)

    return write_and_load


@pytest.mark.parametrize("name", list_built_in())
def test_every_built_in_file_loads(name):
    loaded = load_scenario(name)
    for scenario in (loaded.on_gpu, loaded.on_cpu):
        assert scenario.name == name
        assert scenario.description
        assert scenario.fault == (name if name in list_reproductions() else HYBRID_FAULTS.get(name))
        assert any(case.skip_reason is None for case in expand_scenario(scenario))


def test_nightly_has_every_preset_and_the_boundary_lengths():
    cases = [
        case
        for part in expand_suite("nightly")
        for case in expand_scenario(load_scenario(part).on_gpu)
    ]
    assert len({case.id for case in cases}) == len(cases)
    assert not any(case.skip_reason for case in cases)
    assert {case.model.name for case in cases} >= set(load_presets())
    gemma = {(case.tokens, case.mode) for case in cases if case.model.name == "gemma-4-31b"}
    edges = (16, 1024, 2048, 4096, 65_536, 262_144)
    assert gemma >= {(edge + by, mode) for edge in edges for by in (-1, 0, 1) for mode in MODES}
    assert any(case.engine.neighbours for case in cases)
    assert any((c.mode, c.tokens, c.first_query) == ("decode", 262_144, 0) for c in cases)


def test_sweep_depends_on_its_seed_alone(load_text):
    def lengths(seed, overrides=None):
        text = f"tokens: {{random: 200, shortest: 64, longest: 8K, seed: {seed}}}"
        return load_text(text, overrides).on_gpu.tokens

    assert lengths(1) == lengths(1) != lengths(2)
    assert len(lengths(1)) == 200
    assert 64 <= min(lengths(1)) < 128 < 4096 < max(lengths(1)) <= 8192
    assert lengths(1, {"tokens": "5"}) == (5,)


def test_defaults(load_text):
    scenario = load_text("tokens: 4K+1, 64K", name="my nightly (2).yaml").on_gpu
    assert (scenario.name, scenario.model.name) == ("my-nightly-2", "gemma-4-31b")
    assert (scenario.tokens, scenario.modes) == ((4097, 65_536), MODES)
    assert scenario.backend is None


def test_cpu_section_changes_only_what_it_names(load_text):
    loaded = load_text(TWO_DEVICES)
    gpu, cpu = loaded.on_gpu, loaded.on_cpu
    assert (gpu.model.name, gpu.tokens, gpu.engine.token_budget) == ("gemma-4-31b", (65_536,), 2048)
    assert (cpu.model.name, cpu.tokens, cpu.engine.token_budget) == ("tiny", (4096,), 512)
    assert cpu.engine.block_size == 32


def test_overrides_take_precedence_on_both_devices(load_text):
    overrides = {"model": "GPT-OSS-20B", "tokens": None, "engine": {"token_budget": 64}}
    loaded = load_text(TWO_DEVICES, overrides)
    for scenario in (loaded.on_gpu, loaded.on_cpu):
        assert scenario.model.name == "gpt-oss-20b"
        assert (scenario.engine.block_size, scenario.engine.token_budget) == (32, 64)
    assert loaded.on_cpu.tokens == (4096,)


def test_fault_none_turns_a_reproduction_off():
    assert load_scenario("swa-admission", {"fault": "none"}).on_cpu.fault is None


@pytest.mark.parametrize("backend", ["sdpa", "flex", "flash-attn", "my.kernels:attend"])
def test_backends(backend):
    assert load_scenario("default", {"backend": backend}).on_cpu.backend == backend


def test_quoted_numbers(load_text):
    scenario = load_text('tokens: "4096"\nengine: {block_size: "32"}').on_gpu
    assert (scenario.tokens, scenario.engine.block_size) == ((4096,), 32)


@pytest.mark.parametrize("text", ["2026-01-04", "39914", "007", "1.10", "no"])
def test_name_stays_as_typed(load_text, text):
    scenario = load_text(f"name: {text}\ndescription: {text}\ntokens: 4K").on_gpu
    assert (scenario.name, scenario.description) == (text, text)


@pytest.mark.parametrize(("yes", "no"), [("true", "false"), ("Yes", "No"), ("ON", "OFF")])
def test_boolean_spellings(load_text, yes, no):
    loaded = load_text(
        f"tokens: 4K\nengine: {{admit_only: {yes}}}\ncpu: {{engine: {{admit_only: {no}}}}}"
    )
    assert (loaded.on_gpu.engine.admit_only, loaded.on_cpu.engine.admit_only) == (True, False)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(load_text, encoding):
    assert load_text("tokens: 4K\r\nseed: 010\r\n".encode(encoding)).on_gpu.seed == 10


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("token: 4K", "unknown key 'token'; did you mean 'tokens'?"),
        ("engine: {blok_size: 16}", "engine: unknown key 'blok_size'; did you mean 'block_size'?"),
        ("modes: [chunkd]", "modes: unknown mode 'chunkd'; did you mean 'chunked'?"),
        ("fault: null-blok", "fault: unknown fault 'null-blok'; did you mean 'null-block'?"),
        ("fault: off", "fault: unknown fault 'off'"),
        ("model: gemma4-31b", "model: unknown model 'gemma4-31b'; did you mean 'gemma-4-31b'?"),
        ("backend: flashattn", "backend: unknown backend 'flashattn'; did you mean 'flash-attn'?"),
        ("backend: a/b.py:f", "backend: 'a/b.py:f' is not of the form package.module:function"),
        (
            "engine: {block_size: 65K}",
            "engine.block_size: Input should be less than or equal to 65536",
        ),
        ("engine: {tensor_parallel: 3}", "tensor_parallel: 3 ranks cannot share 32 heads"),
        ("layers: 61", "layers: gemma-4-31b has only 60"),
        ("layers: some", "layers: must be period, all, or a number"),
        ("cpu: {tokens: 1.5K}", "cpu: tokens: '1.5K' is not a length"),
        ("cpu: {tokens: {randm: 3}}", "cpu: tokens: unknown key 'randm'; did you mean 'random'?"),
        ("cpu: {tokens: {random: 3}}", "cpu: tokens.longest: Field required"),
        ("cpu: {tokens: {random: 1, shortest: 9, longest: 8}}", "cpu: tokens: shortest is more"),
        ("cpu: tiny", "cpu: expected keys and values"),
        ("cpu: {tokens: [4,096]}", "line 2: '4,096' could be one number or two"),
        ("tokens: 8K", "line 2: 'tokens' is given twice"),
        ("model: {layer_count: 1}", "model: pattern has full layers, so `full` must describe them"),
        ("seed: !!bool maybe", "line 2: tags such as !!str are not supported"),
        ("budget_seconds: 1:30.0", "budget_seconds: Input should be a valid number"),
    ],
)
def test_error_names_the_file_and_the_field(load_text, text, message):
    with pytest.raises(InputError) as error:
        load_text(f"tokens: 4K\n{text}")
    assert f"mine.yaml: {message}" in str(error.value)


def build_alias_bomb():
    levels = (f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]" for n in range(1, 10))
    return "\n".join(["a0: &a0 1", *levels])


UNUSABLE = {
    "the file is empty": "# nothing\n",
    "expected keys and values": "- 4K",
    "tokens: Field required": "model: tiny",
    "has 0 lengths": "tokens: []",
    "not UTF-8": b"tokens: \xff",
    "larger than the limit of 256 KiB": "#" * (MAX_BYTES + 1),
    "nested more than 16 deep": "tokens: " + "[" * 5000,
    "more than 25,000 values": build_alias_bomb(),
    "the value that contains it": "tokens: &loop [*loop]",
    "up to 40,000 cases": "tokens: " + "1, " * (MAX_LENGTHS + 1),
}


@pytest.mark.parametrize("message", UNUSABLE)
def test_unusable_files(load_text, message):
    with pytest.raises(InputError, match=message):
        load_text(UNUSABLE[message])


def test_maximum_case_count(load_text):
    lengths = ", ".join(map(str, range(1, MAX_LENGTHS + 1)))
    assert len(expand_scenario(load_text(f"tokens: {lengths}").on_gpu)) == 40_000


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("swa-admision", "did you mean 'swa-admission'"),
        ("nightyl", "did you mean 'nightly'"),
        ("missing.yaml", "missing.yaml: No such file"),
        ("~no-such-user/a.yaml", "No such file"),
        ("x" * 300, "unknown scenario"),
        ("/", "Is a directory"),
    ],
)
def test_sources_that_are_not_scenarios(source, message):
    with pytest.raises(InputError, match=message):
        load_scenario(source)
