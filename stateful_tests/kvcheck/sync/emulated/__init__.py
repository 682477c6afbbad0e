"""A CUDA device made of CPU tensors, which predicts where a real one would make the host wait."""
