"""What an update costs: measured on this machine, and modelled for an H100."""
