"""Fine-tuning a pretrained text encoder, in full and with LoRA."""
