"""How the ranks of a group exchange their columns."""
