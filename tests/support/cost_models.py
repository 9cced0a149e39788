"""Made-up cost models. Time is worth one token a second, so every cost is in tokens."""

from truedraft_workers.protocol.cost_model import PRIORS, CostModel, Curve, PassCosts


def cost_model(
    row, draft_pass=0.0, draft_row=0.0, *, row_key=0.0, acceptance_rates=PRIORS, **fields
):
    verify = Curve((1, 2), (1.0, 1.0 + row))
    draft = Curve((1, 2), (draft_pass, draft_pass + draft_row))
    return CostModel(PassCosts(verify, draft, 0.0, row_key), 1.0, acceptance_rates, **fields)


_DEEP = cost_model(0.001)
_SHALLOW = cost_model(0.1, 0.1, 0.02)
_NONE = cost_model(2.0, 10.0, follow_prefill=False)
_EXPLORING = cost_model(0.001, 100.0, follow_prefill=False, explore=True)

# Rounds take the cost models of a list in turn.
COST_MODELS = {
    "deep": [_DEEP],
    "shallow": [_SHALLOW],
    "none": [_NONE],
    "exploring": [_EXPLORING],
    "changing": [_NONE, _DEEP, _NONE, _NONE, _EXPLORING, _SHALLOW, _DEEP],
}
