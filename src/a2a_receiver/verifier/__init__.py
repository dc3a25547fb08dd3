"""Verification of signed push notifications."""
