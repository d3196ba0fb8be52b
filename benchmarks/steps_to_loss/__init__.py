"""Steps to the same test loss, for eigentune and for tuned AdamW, Muon and SOAP."""
