"""A GGUF file or an Ollama model as the base.

Takes its name. Gives a Transformers folder, which is converted once.
"""
