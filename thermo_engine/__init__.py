"""A paged-KV decoding engine with a per-head attention temperature."""
