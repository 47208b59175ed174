"""GGUF, the file format of llama.cpp and Ollama: writing a file, and checking it."""
