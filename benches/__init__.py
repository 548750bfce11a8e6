"""Benchmarks of Croton beside its peers. `benches/run` starts them."""
