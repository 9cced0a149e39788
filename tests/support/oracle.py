"""Drafters that know plain decoding's output, which makes every acceptance pattern reachable."""


class OracleDrafter:
    """Replays `sequences[seed]`, a prompt with its output, and errs where `is_wrong(position)`.

    Requests are told apart by their seeds. The vocabulary must have ids 0 and 1.
    """

    def __init__(self, sequences, is_wrong=lambda position: False):
        self.sequences = sequences
        self.is_wrong = is_wrong

    def propose(self, search):
        for tree in search.trees:
            self.guess(tree)

    def guess(self, tree):
        step, node, room = tree.step, tree.root, tree.step.width
        for position, token in enumerate(self.sequences[step.sampling.seed][step.end :], step.end):
            guesses = (self.mistakes(token) if self.is_wrong(position) else [token])[:room]
            if not guesses:
                break
            room -= len(guesses)
            *_, node = [node.child(guess) for guess in guesses]

    def mistakes(self, token):
        return [other_than(token)]

    def absorb(self, trees, verifications):
        return [tree.step.end for tree in trees]


class TreeOracleDrafter(OracleDrafter):
    """Where it errs, the right token follows as a sibling, and the tree goes on from there."""

    def mistakes(self, token):
        return [other_than(token), token]


def other_than(token):
    return 0 if token else 1
