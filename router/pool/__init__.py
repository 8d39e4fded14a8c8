"""Carries out the scheduler's commands on real processes, and tells it what became of them."""
