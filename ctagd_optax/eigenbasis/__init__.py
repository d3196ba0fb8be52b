"""Eigentune: curvature tuning in the eigenbasis of each layer's gradients."""
