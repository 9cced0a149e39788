"""The instruction sets that the kernels are built for. Importing this does not import torch."""

from truedraft_workers import _native
from truedraft_workers.errors import SetupError

NUMERICS_CLASS = "fma"
NUMERICS_VERSION = 1
"""Goes up whenever the bits of any logit or any noise change."""

PORTABLE = "portable"


def available() -> list[str]:
    """The kernel sets that this CPU can run, best first."""
    return _native.kernel_sets()


def choose(name: str | None) -> str:
    sets = available()
    if name is None:
        return sets[0]
    if name not in sets:
        raise SetupError(
            f"TRUEDRAFT_ISA={name} is not a kernel set for this CPU, which has {', '.join(sets)}"
        )
    return name
