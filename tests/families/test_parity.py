"""Each pair through the real server."""

import pytest

from tests.families.pairs import PAIRS
from tests.support.server import run_truedraft


@pytest.mark.full
@pytest.mark.parametrize("name", PAIRS)
def test_parity_holds_on_two_ranks(pair_of, name):
    pair = pair_of(name)
    engine = "--model", pair.target.folder, "--draft", pair.flag, "--width", 4, "--tp", 2
    result = run_truedraft(
        "parity", *engine, "--kv-dtype", "int8", "--context-length", 512, "--max-tokens", 24
    )
    assert result.returncode == 0, result.stderr
    assert "All token ids and logit digests are equal" in result.stdout
