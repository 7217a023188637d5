"""The benchmark beside vLLM, llama.cpp and transformers. docs/benchmarks.md has the method."""
