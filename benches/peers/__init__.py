"""The same workloads in other systems. Each is a program that prints one JSON object."""
