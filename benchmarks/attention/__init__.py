"""attention against FlashAttention-3, and the fast backends of scaled_dot_product_attention."""
