"""A GGUF file or an Ollama model as the base model."""
