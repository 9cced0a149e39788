"""The instruction sets that the kernels are built for. Importing this does not import torch."""

import os

from truedraft_workers import _native
from truedraft_workers.utils.startup import SetupError

NUMERICS_VERSION = 2
"""Goes up whenever the bits of any logit or any noise change."""

AMX = "amx"
"""The only kernel set outside class `fma`, so it is used only on request."""
PORTABLE = "portable"

_NEVER_ON_HARDWARE = {
    AMX: "on a software model of the tile instructions",
    "neon": "under an emulator",
    "avxvnni": "on a software model of its two instructions",
}


def available() -> list[str]:
    """The kernel sets of class `fma` that this CPU can run, best first."""
    return _native.kernel_sets()


def amx_obstacle() -> str | None:
    """Why this process cannot use AMX, or None. It asks Linux for permission to use the tiles."""
    return _native.amx_obstacle() or None


def numerics_class(kernel_set: str) -> str:
    return AMX if kernel_set == AMX else "fma"


def forced() -> str | None:
    """The kernel set that TRUEDRAFT_ISA names."""
    name = os.environ.get("TRUEDRAFT_ISA") or None
    if name == AMX and (obstacle := amx_obstacle()):
        raise SetupError(f"TRUEDRAFT_ISA=amx cannot be used: {obstacle}")
    return name and choose(name)


def asked(numerics: str | None) -> str | None:
    """The kernel set that --numerics or TRUEDRAFT_ISA asks for."""
    name = forced()
    if name and numerics not in (None, numerics_class(name)):
        raise SetupError(f"TRUEDRAFT_ISA={name} is not of class --numerics {numerics}")
    return AMX if numerics == AMX else name


def choose(name: str | None) -> str:
    return candidates(name)[0]


def candidates(name: str | None) -> list[str]:
    """The kernel set to use when `name` is asked for, then those to fall back on."""
    sets = available()
    if name is None:
        return sets
    if name == AMX:
        return sets if amx_obstacle() else [AMX, *sets]
    if name not in sets:
        raise SetupError(
            f"TRUEDRAFT_ISA={name} is not a kernel set for this CPU, which has {', '.join(sets)}"
        )
    return sets[sets.index(name) :]


def caveats(wanted: str | None, used: str) -> list[str]:
    """A warning if this machine cannot use the kernel set that was asked for."""
    if wanted == AMX and (obstacle := amx_obstacle()):
        return [f"AMX cannot be used: {obstacle}. Using the {used} kernel set, of class fma"]
    return []


def unproven(kernel_set: str) -> str | None:
    """The warning for a server that starts on a kernel set that has never run on hardware."""
    if kernel_set not in _NEVER_ON_HARDWARE:
        return None
    return (
        f"the {kernel_set} kernel set has been tested only {_NEVER_ON_HARDWARE[kernel_set]}. "
        "`truedraft doctor --verify` checks it on this machine"
    )
