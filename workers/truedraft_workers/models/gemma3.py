from truedraft_workers.models.base import Family

FAMILIES: dict[str, Family] = {}
