"""Sees the functions that an accelerated model calls, for as long as its call lasts."""
