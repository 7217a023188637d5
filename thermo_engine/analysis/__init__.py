"""What τ does inside the model: entropies, quality, continuation tendency and forks. Internal, but for `analyze`."""
