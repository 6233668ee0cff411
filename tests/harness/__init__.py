"""Real programs and real peers on loopback, for the tests, drills and benchmarks."""
