"""Opening checkpoints whose state has an earlier layout. No other module knows of those."""
