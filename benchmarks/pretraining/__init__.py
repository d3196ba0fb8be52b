"""Steps and seconds to a loss, for a GPT of any size and a small ResNet."""
