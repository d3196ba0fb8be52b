"""Averaging the iterates of any optimizer, in place of a schedule."""
