"""Routes requests among replicas, and recovers when one is lost."""
