"""Twelve ordinary models in plain PyG and torch, to time with and without `accelerate`."""
