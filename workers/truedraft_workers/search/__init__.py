"""Which guesses to ask a drafter for, and which of them to verify."""
