"""The serving engines that `check` models, and the versions that each known bug affects."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Self, cast, get_args

from packaging.version import InvalidVersion, Version

from stallscope.harness.check.results import CheckName
from stallscope.scenarios.errors import describe_unknown

EngineName = Literal["vllm", "sglang", "generic"]
Release = tuple[int, ...]
CURRENT_VLLM = (0, 36)


class AffectedReleases(NamedTuple):
    """The vLLM releases `first <= release < fixed`."""

    first: Release
    fixed: Release
    is_bidirectional_only: bool = False

    def __str__(self) -> str:
        lower_bound = f">={_format_release(self.first)}," if self.first else ""
        scope = ", bidirectional models only" if self.is_bidirectional_only else ""
        return f"vllm{lower_bound}<{_format_release(self.fixed)}{scope}"


# From the source of the tagged releases. None: a defect that no vLLM release is known to have.
KNOWN_BUGS: dict[CheckName, AffectedReleases | None] = {
    "admission-wall": AffectedReleases((0, 19), (0, 20)),
    "table-width": AffectedReleases((), (0, 27)),
    "tile-overflow": AffectedReleases((), (0, 36), is_bidirectional_only=True),
    "max-length": AffectedReleases((), (0, 32)),
    "int32-wrap": None,
}
NULL_BLOCK_UNCHECKED = AffectedReleases((), (0, 29))
"""These releases start with a pool that is one block short, and then hang."""


@dataclass(frozen=True)
class EngineRelease:
    name: EngineName = "vllm"
    release: Release | None = None
    """None is the current release."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads `NAME` or `NAME==VERSION`. A pre-release counts as its release."""
        name, separator, version_text = (part.strip() for part in text.lower().partition("=="))
        if name not in get_args(EngineName):
            problem = describe_unknown("engine", name, get_args(EngineName))
            raise ValueError(f"{problem} (the form is NAME or NAME==VERSION)")
        if not separator:
            return cls(cast(EngineName, name))
        try:
            version = Version(version_text)
        except InvalidVersion:
            raise ValueError(f"{version_text[:40]!r} is not a version such as 0.19.1") from None
        # A build from a checkout without tags reports 0.1.devN, whatever its age.
        is_untagged = version.is_devrelease and version.release < (0, 2)
        return cls(cast(EngineName, name), None if is_untagged else version.release)

    def __str__(self) -> str:
        release = self.release or (CURRENT_VLLM if self.name == "vllm" else None)
        return f"{self.name}=={_format_release(release)}" if release else self.name

    def is_vllm_since(self, release: Release) -> bool:
        return self.name == "vllm" and (self.release or CURRENT_VLLM) >= release

    def is_affected(self, releases: AffectedReleases | None, is_causal: bool = True) -> bool:
        """The generic engine has every bug."""
        if self.name == "generic":
            return True
        if releases is None or (releases.is_bidirectional_only and is_causal):
            return False
        return self.is_vllm_since(releases.first) and not self.is_vllm_since(releases.fixed)

    @property
    def default_block_size(self) -> int:
        """On a GPU, where the attention back end has no preference of its own."""
        return 1 if self.name == "sglang" else 64 if self.is_vllm_since((0, 36)) else 16

    @property
    def recurrent_state_blocks(self) -> int:
        """The blocks that a request holds in each recurrent group, with default flags.

        Prefix caching adds a second state, and a prefill checkpoint adds a third.
        """
        return 1 + self.is_vllm_since((0, 26)) + self.is_vllm_since((0, 36))


def _format_release(release: Release) -> str:
    return ".".join(map(str, release))
