"""Methods that measure curvature over an epoch and end it with a Newton step."""
