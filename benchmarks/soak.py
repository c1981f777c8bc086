"""Counts false findings in healthy cases of random mode, geometry and log-uniform length.

python benchmarks/soak.py --cases 1000 [--device cuda --seconds 300]
"""

import argparse
import contextlib
import itertools
import math
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stallscope.harness.drill.load import occupy_device
from stallscope.harness.targets.base import CaseContext
from stallscope.harness.targets.engine.target import EngineTarget
from stallscope.scenarios.cases import Case
from stallscope.scenarios.schema import MODES

# Each new geometry costs a GPU several compiles, so it serves for a number of cases.
CASES_PER_GEOMETRY = {"cpu": 1, "cuda": 40}
MAX_TOKENS = {"cpu": 16 * 1024, "cuda": 128 * 1024}


def draw_log_uniform(rng: random.Random, low: int, high: int) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def generate_model(rng: random.Random, device: str) -> dict[str, Any]:
    def generate_attention() -> dict[str, Any]:
        kv_heads = rng.choice([1, 2] if device == "cpu" else [1, 2, 4])
        return {
            "kv_heads": kv_heads,
            "heads": kv_heads * rng.choice([1, 2] if device == "cpu" else [1, 2, 3, 8]),
            "head_dim": rng.choice([32, 64, 96] if device == "cpu" else [64, 96, 128, 256, 512]),
            "softcap": rng.choice([None, None, 50.0]),
            "sinks": rng.random() < 0.2,
        }

    is_causal = rng.random() < 0.9
    patterns = [["full"], ["sliding", "full"], ["sliding", "sliding", "full"], ["latent"]]
    pattern = rng.choice(patterns + [["chunked", "full"], ["recurrent", "full"]] * is_causal)
    latent_dims = rng.choice([(96, 64), (320, 256), (576, 512)])
    return {
        "layer_count": len(pattern),
        "pattern": pattern,
        "qkv_norm": rng.random() < 0.5,
        "causal": is_causal,
        "full": generate_attention(),
        "sliding": generate_attention() | {"window": draw_log_uniform(rng, 16, 2048)},
        "chunked": generate_attention() | {"chunk": draw_log_uniform(rng, 16, 8192)},
        "latent": {"heads": 2, "head_dim": latent_dims[0], "v_head_dim": latent_dims[1]},
        "recurrent": {"heads": rng.choice([1, 8]), "head_dim": 64, "state_size": 64},
    }


def generate_cases(rng: random.Random, device: str) -> Iterator[Case]:
    while True:
        model = generate_model(rng, device)
        fixed = {
            "block_size": rng.choice([16, 32, 64, 128, 544]),
            "dtype": rng.choice(["bf16", "fp16"]),
        }
        for _ in range(CASES_PER_GEOMETRY[device]):
            neighbours = [
                {"tokens": draw_log_uniform(rng, 1, 512), "decode_tokens": 8}
            ] * rng.choice([0, 0, 2])
            varied = {
                "token_budget": rng.choice([None, draw_log_uniform(rng, 256, 8192)]),
                "increment": draw_log_uniform(rng, 512, 4096),
                "decode_tokens": draw_log_uniform(rng, 1, 64),
                "neighbours": neighbours,
            }
            yield Case.model_validate(
                {
                    "scenario": "soak",
                    "model": model,
                    "engine": fixed | varied,
                    "mode": rng.choice(MODES) if model["causal"] else "single",
                    "tokens": draw_log_uniform(rng, 1, MAX_TOKENS[device]),
                    "seed": rng.randrange(2**20),
                }
            )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=math.inf)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    cases = generate_cases(random.Random(arguments.seed), arguments.device)
    directory, failures = Path(tempfile.mkdtemp(prefix="soak-")), 0
    with EngineTarget(arguments.device) as target:
        print(target.environment.device_name)
        for contended, share in ((False, 2 / 3), (True, 1 / 3)):
            verdicts, longest_stall, error = Counter[str](), 0.0, 0.0
            with occupy_device(arguments.device) if contended else contextlib.nullcontext():
                deadline = time.monotonic() + share * arguments.seconds
                for number, case in enumerate(
                    itertools.islice(cases, round(share * arguments.cases))
                ):
                    result = target.run_case(
                        case, CaseContext(context := directory / f"{contended}-{number}")
                    )
                    verdicts[result.label] += 1
                    longest_stall = max(longest_stall, result.longest_silence or 0)
                    if result.verdict == "pass" and result.check:
                        error = max(error, result.check.worst_error or 0)
                        shutil.rmtree(context)
                    else:
                        failures += 1
                        print(
                            context,
                            result.label,
                            result.summary,
                            case.model_dump_json(),
                            flush=True,
                        )
                    if time.monotonic() > deadline:
                        break
            print(
                f"{'contended' if contended else 'alone'}: {dict(verdicts)}, "
                f"longest stall {longest_stall:.2f} s, worst error {error:.4f}",
                flush=True,
            )
    if not failures:
        directory.rmdir()
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
