"""Builders and runners on a Ray cluster."""
