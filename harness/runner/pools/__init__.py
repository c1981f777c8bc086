"""Device pools: local devices or a Ray cluster."""
