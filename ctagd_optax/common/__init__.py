"""What both families of methods stand on."""
