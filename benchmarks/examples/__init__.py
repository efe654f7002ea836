"""The models in notebooks/, at full size on random weights, beside transformers and diffusers."""
