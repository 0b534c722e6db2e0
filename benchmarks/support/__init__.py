"""Environments and measurements that several benchmarks share."""
