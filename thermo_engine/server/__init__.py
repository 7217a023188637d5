"""An OpenAI-compatible HTTP server over one `Engine`. It needs the `serve` extra."""
